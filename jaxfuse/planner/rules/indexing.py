"""Reads and writes at computed positions, with JAX's rules for indices out of range."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfuse.ir.affine import ZERO, Affine, Position, bounds_checks
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.table import Asking, Family, rule
from jaxfuse.planner.rules.values import Values, is_false
from jaxfuse.planner.rules.views import pinned

_SCATTER_OPS = {
    "scatter": None,
    "scatter-add": "add",
    "scatter-sub": "sub",
    "scatter-mul": "mul",
    "scatter-min": "min",
    "scatter-max": "max",
}
UPDATES = frozenset(["dynamic_update_slice", *_SCATTER_OPS])
_INDEXING_PARAMS = "dimension_numbers unique_indices indices_are_sorted mode"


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


@rule("step", Family.INDEXING)
def _step(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """What a scan's body sees of one of its `xs`."""
    xs, count = node.inputs
    last = xs.shape[0] - 1
    t = values.clamped((yield count, ()), last)
    return (yield xs, (last - t if node.params["reverse"] else t, *position))


@rule("dynamic_slice", Family.INDEXING, "slice_sizes", cost=1)
def _dynamic_slice(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source, *scalars = node.inputs
    window = _window(values, source.shape, out.shape, (yield from _scalar_starts(scalars)))
    return (yield source, tuple(a + b for a, b in zip(window.corner, position, strict=True)))


def _known_mode(node: Node) -> str | None:
    mode = node.params["mode"].name
    return None if mode in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS") else f"its mode is {mode}"


@rule(
    "gather",
    Family.INDEXING,
    f"{_INDEXING_PARAMS} slice_sizes fill_value out_sharding",
    4,
    _known_mode,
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
    return values.select(window.in_range, value, _fill(values, node, out))


def _fill(values: Values, node: Node, out: Var) -> Value:
    fill = node.params["fill_value"]
    return values.const(fill if np.isscalar(fill) or isinstance(fill, np.ndarray) else 0, out.dtype)


def scattered_places(node: Node) -> int:
    """How many windows of an update can reach one element."""
    if node.kind == "dynamic_update_slice":
        return 1
    paired = node.params["dimension_numbers"].scatter_indices_batching_dims
    return math.prod(n for d, n in enumerate(node.inputs[1].shape[:-1]) if d not in paired)


def _scatter_objection(node: Node) -> str | None:
    combine = _SCATTER_OPS[node.kind]
    if scattered_places(node) > limits.SCATTERED:
        return f"it scatters to more than {limits.SCATTERED} places"
    if combine and node.output.dtype not in OPS[combine].dtypes:
        return f"{node.primitive} has no kernel form for {node.output.dtype.name}"
    return _known_mode(node)


def windows(
    values: Values, node: Node, position: Position
) -> Asking[list[tuple[Window, Position]]]:
    """The windows that an update writes in the batch of `position`, and their places among all."""
    if node.kind == "dynamic_update_slice":
        target, update, *scalars = node.inputs
        starts = yield from _scalar_starts(scalars)
        return [(_window(values, target.shape, update.shape, starts), ())]
    target, indices, update = node.inputs
    dims = node.params["dimension_numbers"]
    sizes = [n if d in dims.operand_batching_dims else 1 for d, n in enumerate(target.shape)]
    for d, update_dim in zip(_window_dims(node), dims.update_window_dims, strict=True):
        sizes[d] = update.shape[update_dim]
    paired = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    choices = [
        [position[paired[d]]] if d in paired else [Affine(k) for k in range(n)]
        for d, n in enumerate(indices.shape[:-1])
    ]
    found = []
    for place in itertools.product(*choices):
        starts = yield from _vector_starts(indices, place, dims.scatter_dims_to_operand_dims)
        found.append((_window(values, target.shape, sizes, starts), place))
    return found


def _window_dims(node: Node) -> list[int]:
    dims = node.params["dimension_numbers"]
    absent = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    return [d for d in range(len(node.output.shape)) if d not in absent]


def _update_element(node: Node, within: Position, place: Position) -> tuple[Var, Position]:
    if node.kind == "dynamic_update_slice":
        return node.inputs[1], within
    update, window_dims = node.inputs[2], node.params["dimension_numbers"].update_window_dims
    offsets, places = (within[d] for d in _window_dims(node)), iter(place)
    return update, tuple(
        next(offsets if d in window_dims else places) for d in range(len(update.shape))
    )


@rule("dynamic_update_slice", Family.INDEXING, cost=3)
@rule(
    " ".join(_SCATTER_OPS),
    Family.INDEXING,
    f"{_INDEXING_PARAMS} update_jaxpr update_consts",
    cost=lambda node: 4 * scattered_places(node),
    objection=_scatter_objection,
)
def _update(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """Each element asks whether it is written, which turns a scatter into a select."""
    combine = _SCATTER_OPS.get(node.kind)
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
