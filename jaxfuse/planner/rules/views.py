"""Operations that only move elements, to places known before the kernel runs."""

from collections.abc import Sequence

from jaxfuse.ir.affine import ZERO, Affine, Position, Remainder, bounds_checks, reshaped, unflatten
from jaxfuse.ir.values import Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph.kinds import TRAP
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import is_none, understands
from jaxfuse.planner.rules.table import Asking, Family, rule
from jaxfuse.planner.rules.values import Values, is_false


def _with(position: Position, dimension: int, coordinate: Affine) -> Position:
    return (*position[:dimension], coordinate, *position[dimension + 1 :])


def _without(position: Position, dimension: int) -> Position:
    return (*position[:dimension], *position[dimension + 1 :])


def _moves_no_data(node: Node) -> Refusal | None:
    before, after = (var.aval.sharding.spec for var in (node.inputs[0], node.output))
    sums = before.unreduced or before.reduced or after.unreduced or after.reduced
    stays = all(old in (None, new) for old, new in zip(before, after))
    chosen_by_xla = node.output.aval.sharding.mesh.are_all_axes_auto  # as around a gather
    return None if not sums and (stays or chosen_by_xla) else refusal(Cause.MOVES_BETWEEN_DEVICES)


_RESHARD = understands("dst_sharding concrete_mesh", reduction_order=is_none)
_CONSTRAINT = understands("sharding context_mesh unconstrained_dims", layout=is_none)


@rule("reshard", Family.RESHAPE, _RESHARD, 0, _moves_no_data)
@rule("sharding_constraint", Family.RESHAPE, _CONSTRAINT)
@rule("pvary", Family.RESHAPE, understands("axes", axis_index_groups=is_none))
@rule("squeeze", Family.RESHAPE, understands("dimensions"))
@rule("reshape", Family.RESHAPE, understands("new_sizes sharding", dimensions=is_none))
@rule("random_clone", Family.RESHAPE)
@rule("identity", Family.RESHAPE, None)
@rule("duplicate", Family.VIEW, None)
def _reshape(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    return (yield source, reshaped(position, out.shape, source.shape))


@rule(TRAP, Family.VIEW, None)
def _trap(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    yield node.inputs[1], ()  # the loop notes it
    return (yield node.inputs[0], position)


@rule("broadcast_in_dim", Family.VIEW, understands("shape broadcast_dimensions sharding"))
def _broadcast(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    kept = zip(node.params["broadcast_dimensions"], source.shape, strict=True)
    return (yield source, tuple(ZERO if n == 1 else position[d] for d, n in kept))


@rule("tile", Family.VIEW, understands("reps"), cost=2)
def _tile(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    source = node.inputs[0]
    wrapped = tuple(divmod(c, n)[1] for c, n in zip(position, source.shape, strict=True))
    return (yield source, wrapped)


@rule("transpose", Family.VIEW, understands("permutation"))
def _transpose(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    moved = dict(zip(node.params["permutation"], position, strict=True))
    return (yield node.inputs[0], tuple(moved[d] for d in range(len(position))))


@rule("rev", Family.VIEW, understands("dimensions"))
def _reverse(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    return (yield node.inputs[0], mirrored(node, position))


def mirrored(node: Node, position: Position) -> Position:
    for d in node.params["dimensions"]:
        position = _with(position, d, node.output.shape[d] - 1 - position[d])
    return position


@rule("slice", Family.VIEW, understands("start_indices limit_indices strides"))
def _slice(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    return (yield node.inputs[0], _sliced(position, node.params["start_indices"], strides_of(node)))


def strides_of(piece: Node) -> tuple[int, ...]:
    """Those of a slice, where JAX gives None for all ones."""
    return tuple(piece.params["strides"] or [1] * len(piece.output.shape))


def _sliced(position: Position, starts: Sequence[int], strides: Sequence[int]) -> Position:
    steps = zip(position, strides, starts, strict=True)
    return tuple(c * stride + start for c, stride, start in steps)


@rule("split", Family.VIEW, understands("sizes axis"))
def _split(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d = node.params["axis"]
    start = node.elements_before[node.number_of[out]] // (out.size // out.shape[d])
    return (yield node.inputs[0], _with(position, d, position[d] + start))


@rule("unstack", Family.VIEW, understands("axis"))
def _unstack(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d = node.params["axis"]
    return (yield node.inputs[0], (*position[:d], Affine(node.number_of[out]), *position[d:]))


def _few_pieces(node: Node) -> Refusal | None:
    many = len(node.inputs) > limits.PIECES
    return refusal(Cause.TOO_MANY_PIECES, limit=limits.PIECES) if many else None


def joined_dimension(node: Node) -> int:
    return int(node.params["axis" if node.kind == "stack" else "dimension"])


@rule("concatenate", Family.VIEW, understands("dimension"), lambda n: len(n.inputs), _few_pieces)
@rule("stack", Family.VIEW, understands("axis"), lambda n: len(n.inputs), _few_pieces)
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


@rule("windows", Family.VIEW, None, cost=1)
def _windows(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    d, (counts, shifts) = node.params["axis"], zip(*node.params["shifts"], strict=True)
    at = _sliced(_without(position, d), node.params["start"], node.params["strides"])
    for number, shift in zip(unflatten(position[d], counts), shifts, strict=True):
        at = tuple(c + number * distance for c, distance in zip(at, shift, strict=True))
    return (yield node.inputs[0], at)


@rule("roll", Family.VIEW, None, cost=1)
def _roll(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """In a gradient, a second input is the zero that JAX adds, which makes -0.0 positive."""
    (source, *zero), d = node.inputs, node.params["dimension"]
    coordinate, extent = position[d], out.shape[d]
    if isinstance(atom := coordinate.atom, Remainder) and atom.divisor == extent:
        coordinate = atom.operand  # so that a roll there and back again is no roll
    _, wrapped = divmod(coordinate + node.params["start"], extent)
    value = yield source, _with(position, d, wrapped)
    return values.apply("add", value, (yield zero[0], ())) if zero else value


@rule("pad", Family.VIEW, understands("padding_config"), cost=1)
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
