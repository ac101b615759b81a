"""Reads and writes at computed positions, with JAX's rules for indices out of range."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import ZERO, Affine, Position, bounds_checks
from jaxfuse.ir.dtypes import BOOL, F32, U32, U64
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import understands
from jaxfuse.planner.rules.table import Asking, Family, rule
from jaxfuse.planner.rules.values import Values, is_false
from jaxfuse.planner.rules.views import pinned

SCATTER_OPS = {
    "scatter": None,
    "scatter-add": "add",
    "scatter-sub": "sub",
    "scatter-mul": "mul",
    "scatter-min": "min",
    "scatter-max": "max",
}
UPDATES = frozenset(["dynamic_update_slice", *SCATTER_OPS])
_INDEXING = "dimension_numbers unique_indices indices_are_sorted out_sharding"


@dataclass(frozen=True)
class Window:
    """A box of an array, with its corner clamped so that it lies inside."""

    corner: Position
    sizes: tuple[int, ...]
    in_range: Value  # whether no clamping was needed


def _window(
    values: Values, shape: Sequence[int], sizes: Sequence[int], starts: dict[int, Value]
) -> Window:
    corner, checks = [ZERO] * len(shape), []
    for d, start in starts.items():
        limit = min(shape[d] - sizes[d], np.iinfo(start.dtype).max)
        corner[d] = values.clamped(start, limit)
        checks.append(values.apply("ge", start, values.const(0, start.dtype), dtype=BOOL))
        checks.append(values.apply("le", start, values.const(limit, start.dtype), dtype=BOOL))
    return Window(tuple(corner), tuple(sizes), values.all(checks))


def _scalar_starts(scalars: Sequence[Var]) -> Asking[dict[int, Value]]:
    starts = {}
    for d, scalar in enumerate(scalars):
        starts[d] = yield scalar, ()
    return starts


def _vector_starts(
    indices: Var, at: Sequence[Affine], dims: Sequence[int]
) -> Asking[dict[int, Value]]:
    starts = {}
    for k, d in enumerate(dims):
        starts[d] = yield indices, (*at, Affine(k))
    return starts


@rule("step", Family.INDEXING, None)
def _step(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """What a scan's body sees of one of its `xs`."""
    xs, count = node.inputs
    last = xs.shape[0] - 1
    t = values.clamped((yield count, ()), last)
    return (yield xs, (last - t if node.params["reverse"] else t, *position))


@rule("dynamic_slice", Family.INDEXING, understands("slice_sizes"), cost=1)
def _dynamic_slice(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source, *scalars = node.inputs
    window = _window(values, source.shape, out.shape, (yield from _scalar_starts(scalars)))
    return (yield source, tuple(a + b for a, b in zip(window.corner, position, strict=True)))


def _is_known_mode(mode: Any) -> bool:
    return getattr(mode, "name", None) in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")


def _fill_value(gather: Node) -> np.ndarray | None:
    """What a gather gives out of range. None if that would take a cast that is not exact."""
    given, result = gather.params["fill_value"], gather.output
    if not isinstance(given, int | float | complex | np.generic | np.ndarray) or np.ndim(given):
        return None
    is_key = compat.key_impl_name(result.aval.dtype) is not None
    dtype = U32 if is_key else result.dtype
    if np.iscomplexobj(given) and dtypes.kind(dtype) != "complex":
        return None
    with np.errstate(all="ignore"):
        fill = np.asarray(given).astype(dtype)
    if fill.item() != np.asarray(given).item() and not (fill != fill and given != given):
        # A wide float is rounded alike by all. The rest would depend on the way that JAX takes.
        return fill if dtype == F32 and np.isfinite(fill) else None
    return fill.astype(U64) * np.uint64(1 << 32 | 1) if is_key else fill  # in both of its words


def _fills_exactly(gather: Node) -> Refusal | None:
    if gather.params["mode"].name == "FILL_OR_DROP" and _fill_value(gather) is None:
        return refusal(
            Cause.UNKNOWN_PARAMETER, name="fill_value", value=gather.params["fill_value"]
        )
    return None


@rule(
    "gather",
    Family.INDEXING,
    understands(f"{_INDEXING} slice_sizes fill_value", mode=_is_known_mode),
    4,
    _fills_exactly,
)
def _gather(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source, indices = node.inputs
    dims = node.params["dimension_numbers"]
    batch = [c for d, c in enumerate(position) if d not in dims.offset_dims]
    starts = yield from _vector_starts(indices, batch, dims.start_index_map)
    window = _window(values, source.shape, node.params["slice_sizes"], starts)
    offsets = (position[d] for d in dims.offset_dims)
    paired = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    at = []
    for d, corner in enumerate(window.corner):
        if d in paired:
            at.append(batch[paired[d]])
        else:
            at.append(corner if d in dims.collapsed_slice_dims else corner + next(offsets))
    value = yield source, tuple(at)
    if node.params["mode"].name != "FILL_OR_DROP":
        return value
    return values.select(window.in_range, value, values.const(_fill_value(node), out.dtype))


def scattered_places(node: Node) -> int:
    """How many windows of an update can reach one element."""
    if node.kind == "dynamic_update_slice":
        return 1
    paired = node.params["dimension_numbers"].scatter_indices_batching_dims
    return math.prod(n for d, n in enumerate(node.inputs[1].shape[:-1]) if d not in paired)


def _scatter_objection(node: Node) -> Refusal | None:
    combine, function = SCATTER_OPS[node.kind], node.params["update_jaxpr"]
    if combine and node.output.dtype not in OPS[combine].dtypes:
        return refusal(Cause.NO_FORM_FOR_DTYPE, dtype=node.output.dtype)
    if not _is_just(combine, function):  # as in `x.at[i].apply(f)`
        return refusal(Cause.UNKNOWN_PARAMETER, name="update_jaxpr", value=function)
    if scattered_places(node) > limits.SCATTERED:  # last, since a rewrite can lift this one
        return refusal(Cause.TOO_MANY_PLACES, limit=limits.SCATTERED)
    return None


def _is_just(op: str | None, jaxpr: Any) -> bool:
    """Whether a function of (old, new) applies this op to them, or with no op returns the new."""
    if jaxpr is None:
        return op is None
    body, _ = compat.open_jaxpr(jaxpr)
    steps = [(compat.primitive_name(e), list(e.invars), list(e.outvars)) for e in body.eqns]
    if op is None:
        return not steps and list(body.outvars) == list(body.invars[1:])
    return steps == [(op, list(body.invars), list(body.outvars))]


def window_sizes(update: Node) -> tuple[int, ...]:
    """The shape of each box that an update writes. It spans the dimensions of a batch."""
    if update.kind == "dynamic_update_slice":
        return update.inputs[1].shape
    dims = update.params["dimension_numbers"]
    sizes = [n if d in dims.operand_batching_dims else 1 for d, n in enumerate(update.output.shape)]
    for d, update_dim in zip(window_dims(update), dims.update_window_dims, strict=True):
        sizes[d] = update.inputs[2].shape[update_dim]
    return tuple(sizes)


def scatter_batch_dims(update: Node) -> tuple[int, ...]:
    """The dimensions along which each index has windows of its own."""
    if update.kind == "dynamic_update_slice":
        return ()
    return tuple(update.params["dimension_numbers"].operand_batching_dims)


def windows(
    values: Values, node: Node, position: Position
) -> Asking[list[tuple[Window, Position]]]:
    """The windows that an update writes in the batch of `position`, and their places among all."""
    shape, sizes = node.output.shape, window_sizes(node)
    if node.kind == "dynamic_update_slice":
        starts = yield from _scalar_starts(node.inputs[2:])
        return [(_window(values, shape, sizes, starts), ())]
    indices, dims = node.inputs[1], node.params["dimension_numbers"]
    paired = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    choices = [
        [position[paired[d]]] if d in paired else [Affine(k) for k in range(n)]
        for d, n in enumerate(indices.shape[:-1])
    ]
    found = []
    for place in itertools.product(*choices):
        starts = yield from _vector_starts(indices, place, dims.scatter_dims_to_operand_dims)
        found.append((_window(values, shape, sizes, starts), place))
    return found


def window_dims(node: Node) -> list[int]:
    """Those of a scatter's result that its updates run along."""
    dims = node.params["dimension_numbers"]
    absent = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    return [d for d in range(len(node.output.shape)) if d not in absent]


def _update_element(node: Node, within: Position, place: Position) -> tuple[Var, Position]:
    if node.kind == "dynamic_update_slice":
        return node.inputs[1], within
    update, in_window = node.inputs[2], node.params["dimension_numbers"].update_window_dims
    offsets, places = (within[d] for d in window_dims(node)), iter(place)
    return update, tuple(
        next(offsets if d in in_window else places) for d in range(len(update.shape))
    )


@rule("dynamic_update_slice", Family.INDEXING, cost=3)
@rule(
    " ".join(SCATTER_OPS),
    Family.INDEXING,
    understands(f"{_INDEXING} update_jaxpr", mode=_is_known_mode, update_consts=lambda c: not c),
    cost=lambda node: 4 * scattered_places(node),
    objection=_scatter_objection,
)
def _update(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """Each element asks whether it is written, which turns a scatter into a select."""
    combine = SCATTER_OPS.get(node.kind)
    drops = node.kind != "dynamic_update_slice" and node.params["mode"].name != "CLIP"
    value = yield node.inputs[0], position
    for window, place in (yield from windows(values, node, position)):
        within = [c - corner for c, corner in zip(position, window.corner, strict=True)]
        hit = values.holds(bounds_checks(within, window.sizes))
        hit = values.all([hit, window.in_range]) if drops else hit
        if not is_false(hit):
            new = yield _update_element(node, pinned(within, window.sizes), place)
            value = values.select(hit, values.apply(combine, value, new) if combine else new, value)
    return value
