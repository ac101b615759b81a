"""jax.random with threefry keys. A key is one uint64, with its first word in the low half."""

from jaxfuse import compat
from jaxfuse.ir.affine import Affine, Position, flatten
from jaxfuse.ir.dtypes import U32, U64
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import understands
from jaxfuse.planner.rules.table import Asking, Family, operands_at, rule
from jaxfuse.planner.rules.values import Values

_HASH_COST = OPS["threefry"].cost


def _words(values: Values, pair: Value) -> tuple[Value, Value]:
    high = values.apply("shift_right_logical", pair, values.const(32, U64))
    return values.cast(pair, U32), values.cast(high, U32)


def _pair(values: Values, low: Value, high: Value) -> Value:
    shifted = values.apply("shift_left", values.cast(high, U64), values.const(32, U64))
    return values.apply("or", values.cast(low, U64), shifted)


def _counts_by_position(node: Node) -> Refusal | None:
    with node.eqn.ctx.manager:
        partitionable = compat.flag("jax_threefry_partitionable")
    return None if partitionable else refusal(Cause.LEGACY_RANDOM)


@rule(
    "random_split",
    Family.ARITHMETIC,
    understands("shape out_sharding"),
    _HASH_COST,
    _counts_by_position,
)
def _split(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    keys = node.inputs[0]
    rank = len(keys.shape)
    counter = values.index(flatten(position[rank:], out.shape[rank:]), U64)
    return values.apply("threefry", (yield keys, position[:rank]), counter)


_BITS_PARAMS = understands(
    "shape out_sharding",
    bit_width=lambda bits: bits in (8, 16, 32, 64),
    num_streams=lambda streams: streams == 1,
)
_OF_A_KEY = understands("impl")  # the key's dtype says it too, and only threefry's is supported


@rule("random_bits", Family.ARITHMETIC, _BITS_PARAMS, _HASH_COST, _counts_by_position)
def _bits(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    first, second = _words(values, (yield from _split(values, node, out, position)))
    if out.dtype == U64:
        return _pair(values, second, first)
    return values.cast(values.apply("xor", first, second), out.dtype)


@rule("random_fold_in", Family.ARITHMETIC, cost=_HASH_COST)
def _fold_in(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    key, data = yield from operands_at(node, position)
    return values.apply("threefry", key, values.cast(values.cast(data, U32), U64))


@rule("random_seed", Family.ARITHMETIC, _OF_A_KEY, cost=1)
def _seed(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    seed = yield node.inputs[0], position
    wide = values.cast(seed if seed.dtype.itemsize == 8 else values.cast(seed, U32), U64)
    low, high = _words(values, wide)
    return _pair(values, high, low)


@rule("random_wrap", Family.RESHAPE, _OF_A_KEY)
def _wrap(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    first = yield node.inputs[0], (*position, Affine(0))
    return _pair(values, first, (yield node.inputs[0], (*position, Affine(1))))


@rule("random_unwrap", Family.RESHAPE)
def _unwrap(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    first, second = _words(values, (yield node.inputs[0], position[:-1]))
    return values.select(values.holds([position[-1] - 1]), second, first)
