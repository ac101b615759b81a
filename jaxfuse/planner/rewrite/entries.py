"""Takes what a step adds to a table apart into terms, each with its place in the table.

The gradient of `table[i]` is `scatter_add(zeros, i, terms)`, and on its way to the total it may be
padded, reshaped, masked and summed. Such nodes only move elements or add them up. So a walk back
from the total can hand each input the places where its elements end up: a pad becomes a slice of
the places, a scatter a gather, and a select sends the case that it drops nowhere.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import I32
from jaxfuse.planner.analyse.uses import linear_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.rewrite.rewriter import Rewriter

NOWHERE = np.iinfo(I32).max  # the place of a term that is dropped, past the end of any table
MOST_PATHS = 64  # from one array to the table

_IN_PLACE = frozenset(["add", "add_any", "sub", "neg", "convert_element_type", "select_n"])
_RESHAPES = frozenset(["identity", "reshape", "squeeze", "pvary"])


@dataclass(frozen=True)
class Entry:
    terms: Var
    places: Var  # of the same shape: positions in the flattened table
    is_negated: bool = False


def moved_inputs(node: Node) -> list[int]:
    """The inputs whose elements a node only moves, drops or adds up, each to at most one place."""
    if not node.is_understood:
        return []
    match node.kind:
        case "scatter-add" | "scatter-sub":
            return [0, 2]
        case "dynamic_update_slice":
            return [1] if constant_in(node.inputs[0]) == 0 else []
        case "pad":
            return [0] if constant_in(node.inputs[1]) == 0 else []
        case "convert_element_type" if _changes_kind(node):  # between real and complex
            return []
        case kind if kind in _IN_PLACE:
            linear = linear_in(node, {})
            return linear if all(node.inputs[n].shape == node.output.shape for n in linear) else []
        case kind if kind in _RESHAPES:
            return linear_in(node, {}) if kind != "reshape" or not node.params["dimensions"] else []
        case kind if kind in ("transpose", "rev", "reduce_sum", "slice", *kinds.JOINS):
            return linear_in(node, {})
        case "split" | "unstack":
            return [0]
    return []


def moved_from(nodes: Iterable[Node], sources: Iterable[Var]) -> set[Var]:
    """The sources, and the arrays that their elements are moved to."""
    found = set(sources)
    for node in nodes:
        if any(node.inputs[n] in found for n in moved_inputs(node)):
            found.update(node.outputs)
    return found


def entries_of(
    table: Var, total: Var, loop: LoopNode, body: Rewriter, ahead: Rewriter
) -> list[Entry] | None:
    """All that an array of a step is the sum of, but for the `total` that it goes on from.

    Places are computed in `body`, or `ahead` of the loop if they are the same on every step.
    None if there are too many paths to follow.
    """
    nodes = loop.makers([table])
    with_total = moved_from(nodes, [total])
    spreading = (*kinds.SUMMING_SCATTERS, "dynamic_update_slice", "pad")
    sparse = moved_from(nodes, (n.output for n in nodes if n.kind in spreading and moved_inputs(n)))
    varying = set(loop.defined)

    def call(function: partial[list[Array]], operands: Sequence[Var]) -> Var:
        scope = ahead if varying.isdisjoint(operands) else body
        (places,) = scope.call(loop.eqn, function, operands)
        varying.update([places] if scope is body else [])
        return places

    reached: dict[Var, list[Entry]] = defaultdict(list)
    reached[table].append(Entry(table, call(partial(_own_places, table.shape), [])))
    for node, var in [(maker, out) for maker in reversed(nodes) for out in maker.outputs]:
        if var not in reached or not (var in with_total or var in sparse or _is_no_larger(node)):
            continue
        entries = reached.pop(var)
        if var in with_total and len(entries) > 1:  # through the cases of selects, so never both
            entries = [Entry(var, call(partial(_any_place), [each.places for each in entries]))]
        if len(entries) > MOST_PATHS:
            return None
        moved = moved_inputs(node)
        others = [operand for n, operand in enumerate(node.inputs) if n not in moved]
        for n in (n for n in moved if constant_in(node.inputs[n]) != 0):
            negates = (node.kind, n) in (("neg", 0), ("sub", 1), ("scatter-sub", 2))
            for entry in entries:
                if not _keeps_places(node, n):
                    places = call(partial(_places_of_input, node, n, var), [entry.places, *others])
                    entry = replace(entry, places=places)
                source = node.inputs[n]
                reached[source].append(Entry(source, entry.places, entry.is_negated != negates))
    return [entry for var, entries in reached.items() if var is not total for entry in entries]


def _changes_kind(cast: Node) -> bool:
    return dtypes.kind(cast.inputs[0].dtype) != dtypes.kind(cast.output.dtype)


def _is_no_larger(node: Node) -> bool:
    """Whether its input would do as well for the terms: two entries may then share them."""
    is_unary = node.kind in ("neg", "convert_element_type", *_RESHAPES)
    return is_unary and bool(moved_inputs(node)) and node.inputs[0].nbytes <= node.output.nbytes


def _keeps_places(node: Node, n: int) -> bool:
    is_operand = node.kind in kinds.SUMMING_SCATTERS and n == 0
    return is_operand or (node.kind in _IN_PLACE and node.kind != "select_n")


def _own_places(shape: tuple[int, ...]) -> list[Array]:
    return [lax.reshape(lax.iota(I32, int(np.prod(shape))), shape)]


def _any_place(*places: Array) -> list[Array]:
    return [reduce(lax.min, places)]


def _places_of_input(node: Node, n: int, out: Var, places: Array, *others: Array) -> list[Array]:
    """A node's transpose, applied to the places of `out`. It does not move the `others`."""
    shape, params = node.inputs[n].shape, node.params
    match node.kind:
        case "select_n":
            nowhere = jnp.full_like(places, NOWHERE)
            cases = (places if k == n else nowhere for k in range(1, len(node.inputs)))
            return [lax.select_n(others[0], *cases)]
        case "scatter-add" | "scatter-sub":
            return [_gathered(node, places, *others)]
        case "dynamic_update_slice":
            return [lax.dynamic_slice(places, others[1:], shape, allow_negative_indices=False)]
        case "pad":
            config = params["padding_config"]
            spaced = _padded(places, [(-low, -high, 0) for low, high, _ in config])
            return [lax.slice(spaced, [0] * len(shape), spaced.shape, [c[2] + 1 for c in config])]
        case "slice":
            return [_within(shape, places, params["start_indices"], params["strides"])]
        case "split" | "unstack":
            axis, pieces = params["axis"], node.outputs[: node.number_of[out]]
            places = lax.expand_dims(places, [axis]) if node.kind == "unstack" else places
            start = sum(piece.size for piece in pieces) * shape[axis] // node.inputs[0].size
            return [_within(shape, places, [start * (d == axis) for d in range(len(shape))])]
        case "concatenate":
            d = params["dimension"]
            start = sum(piece.shape[d] for piece in node.inputs[:n])
            return [lax.slice_in_dim(places, start, start + shape[d], axis=d)]
        case "stack":
            return [lax.index_in_dim(places, n, params["axis"], keepdims=False)]
        case "transpose":
            return [lax.transpose(places, np.argsort(params["permutation"]).tolist())]
        case "rev":
            return [lax.rev(places, params["dimensions"])]
        case "reduce_sum":
            kept = _without(len(shape), params["axes"])
            return [lax.broadcast_in_dim(places, shape, kept)]
    return [lax.reshape(places, shape)]


def _within(
    shape: Sequence[int], places: Array, starts: Sequence[int], strides: Sequence[int] | None = None
) -> Array:
    """The places of an array, of which only a slice has any."""
    dims = zip(shape, places.shape, starts, strides or [1] * len(shape), strict=True)
    return _padded(places, [(at, n - at - (k - 1) * step - 1, step - 1) for n, k, at, step in dims])


def _padded(places: Array, config: Sequence[tuple[int, int, int]]) -> Array:
    return lax.pad(places, np.int32(NOWHERE), config) if np.any(config) else places


def _gathered(scatter: Node, places: Array, indices: Array) -> Array:
    dims, updates = scatter.params["dimension_numbers"], scatter.inputs[2]
    windowed = _without(places.ndim, [*dims.inserted_window_dims, *dims.operand_batching_dims])
    sizes = [1] * places.ndim
    for d, update_dim in zip(windowed, dims.update_window_dims, strict=True):
        sizes[d] = updates.shape[update_dim]
    gather_dims = lax.GatherDimensionNumbers(
        offset_dims=dims.update_window_dims,
        collapsed_slice_dims=dims.inserted_window_dims,
        start_index_map=dims.scatter_dims_to_operand_dims,
        operand_batching_dims=dims.operand_batching_dims,
        start_indices_batching_dims=dims.scatter_indices_batching_dims,
    )
    # A scatter that was promised indices in bounds drops the others, where a gather would clip.
    mode = "clip" if scatter.params["mode"].name == "CLIP" else "fill"
    return lax.gather(places, indices, gather_dims, sizes, mode=mode, fill_value=NOWHERE)


def _without(rank: int, dims: Collection[int]) -> list[int]:
    return [d for d in range(rank) if d not in dims]
