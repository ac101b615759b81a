"""Operations that only move elements, to places known before the kernel runs."""

from collections.abc import Sequence

from jaxfuse.ir.affine import ZERO, Affine, Position, Remainder, bounds_checks, reshaped
from jaxfuse.ir.plan import Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.table import Asking, Family, rule
from jaxfuse.planner.rules.values import Values, is_false


def _with(position: Position, dimension: int, coordinate: Affine) -> Position:
    return (*position[:dimension], coordinate, *position[dimension + 1 :])


def _without(position: Position, dimension: int) -> Position:
    return (*position[:dimension], *position[dimension + 1 :])


def _keeps_order(node: Node) -> str | None:
    return None if node.params.get("dimensions") is None else "the reshape also transposes"


def _moves_no_data(node: Node) -> str | None:
    before, after = (var.aval.sharding.spec for var in (node.inputs[0], node.output))
    if before.unreduced or before.reduced or after.unreduced or after.reduced:
        return "it sums over devices"
    stays = all(old in (None, new) for old, new in zip(before, after))
    chosen_by_xla = node.output.aval.sharding.mesh.are_all_axes_auto  # as around a gather
    return None if stays or chosen_by_xla else "it moves data between devices"


@rule("reshard", Family.RESHAPE, "dst_sharding concrete_mesh", objection=_moves_no_data)
@rule("sharding_constraint", Family.RESHAPE, "sharding context_mesh unconstrained_dims")
@rule("identity squeeze pvary random_clone", Family.RESHAPE, "dimensions axes axis_index_groups")
@rule("reshape", Family.RESHAPE, "new_sizes dimensions sharding", objection=_keeps_order)
@rule("duplicate", Family.VIEW)
def _reshape(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    return (yield source, reshaped(position, out.shape, source.shape))


@rule("broadcast_in_dim", Family.VIEW, "shape broadcast_dimensions sharding")
def _broadcast(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    kept = zip(node.params["broadcast_dimensions"], source.shape, strict=True)
    return (yield source, tuple(ZERO if n == 1 else position[d] for d, n in kept))


@rule("tile", Family.VIEW, "reps", cost=2)
def _tile(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    wrapped = tuple(divmod(c, n)[1] for c, n in zip(position, source.shape, strict=True))
    return (yield source, wrapped)


@rule("transpose", Family.VIEW, "permutation")
def _transpose(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    moved = dict(zip(node.params["permutation"], position, strict=True))
    return (yield node.inputs[0], tuple(moved[d] for d in range(len(position))))


@rule("rev", Family.VIEW, "dimensions")
def _reverse(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    return (yield node.inputs[0], mirrored(node, position))


def mirrored(node: Node, position: Position) -> Position:
    for d in node.params["dimensions"]:
        position = _with(position, d, node.output.shape[d] - 1 - position[d])
    return position


@rule("slice", Family.VIEW, "start_indices limit_indices strides")
def _slice(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    strides = node.params["strides"] or [1] * len(position)
    steps = zip(position, strides, node.params["start_indices"], strict=True)
    return (yield node.inputs[0], tuple(c * stride + start for c, stride, start in steps))


@rule("split", Family.VIEW, "sizes axis")
def _split(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d = node.params["axis"]
    start = node.elements_before[node.number_of[out]] // (out.size // out.shape[d])
    return (yield node.inputs[0], _with(position, d, position[d] + start))


@rule("unstack", Family.VIEW, "axis")
def _unstack(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d = node.params["axis"]
    return (yield node.inputs[0], (*position[:d], Affine(node.number_of[out]), *position[d:]))


def _few_pieces(node: Node) -> str | None:
    many = len(node.inputs) > limits.PIECES
    return f"it joins more than {limits.PIECES} arrays" if many else None


def joined_dimension(node: Node) -> int:
    return int(node.params["axis" if node.kind == "stack" else "dimension"])


@rule("concatenate stack", Family.VIEW, "dimension axis", lambda n: len(n.inputs), _few_pieces)
def _join(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d, start = joined_dimension(node), 0
    joined: Value | None = None
    for piece in node.inputs:
        length = 1 if node.kind == "stack" else piece.shape[d]
        within = position[d] - start
        start += length
        if within.hi >= 0 and within.lo < length:
            inside = _with(position, d, ZERO if length == 1 else within)
            value = yield piece, (_without(position, d) if node.kind == "stack" else inside)
            joined = values.select(values.holds([within]), value, joined or value)
    return joined or values.const(0, out.dtype)


@rule("roll", Family.VIEW, cost=1)
def _roll(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """In a gradient, a second input is the zero that JAX adds, which makes -0.0 positive."""
    (source, *zero), d = node.inputs, node.params["dimension"]
    coordinate, extent = position[d], out.shape[d]
    if isinstance(atom := coordinate.atom, Remainder) and atom.divisor == extent:
        coordinate = atom.operand  # so that a roll there and back again is no roll
    _, wrapped = divmod(coordinate + node.params["start"], extent)
    value = yield source, _with(position, d, wrapped)
    return values.apply("add", value, (yield zero[0], ())) if zero else value


@rule("pad", Family.VIEW, "padding_config", cost=1)
def _pad(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source, padding = node.inputs
    inner, on_grid = [], []
    for coordinate, (low, _, gap) in zip(position, node.params["padding_config"], strict=True):
        quotient, remainder = divmod(coordinate - low, int(gap) + 1)
        inner.append(quotient)
        on_grid += [-remainder] if gap else []
    inside = values.holds([*on_grid, *bounds_checks(inner, source.shape)])
    outside = yield padding, ()
    if is_false(inside):
        return outside
    return values.select(inside, (yield source, pinned(inner, source.shape)), outside)


def pinned(position: Sequence[Affine], shape: Sequence[int]) -> Position:
    """A position that only counts inside the shape, where a dimension of 1 has one coordinate."""
    return tuple(ZERO if n == 1 else c for c, n in zip(position, shape, strict=True))
