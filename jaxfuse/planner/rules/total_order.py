"""The comparisons of sorts and searches, in which NaNs have a place."""

import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Position
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Apply, Const, Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.table import Asking, Family, operands_at, rule
from jaxfuse.planner.rules.values import Values


def _is_ordered(node: Node) -> Refusal | None:
    dtype = node.inputs[0].dtype
    has_order = dtype in OPS["lt"].dtypes and (dtype.itemsize > 1 or not dtypes.is_narrow(dtype))
    return None if has_order else refusal(Cause.NO_FORM_FOR_DTYPE, dtype=dtype)


@rule("lt_to le_to eq_to", Family.ARITHMETIC, cost=5, objection=_is_ordered)
def _in_total_order(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """By sign and magnitude, so a NaN lies beyond infinity."""
    operands = yield from operands_at(node, position)
    name = node.kind.removesuffix("_to")
    if dtypes.kind(operands[0].dtype) != "float":
        return values.apply(name, *operands, dtype=BOOL)
    a, b = map(_before_canonical, operands)
    if a is None or b is None or name == "eq":
        return values.apply(name, *(_as_ordered_bits(values, x) for x in operands), dtype=BOOL)
    # All NaNs are equal and last, so `low <= high` holds wherever `high` is one.
    low, high = (a, b) if name == "le" else (b, a)
    tests = values.apply("le", low, high, dtype=BOOL), values.apply("ne", high, high, dtype=BOOL)
    at_most = values.apply("or", *tests)
    return at_most if name == "le" else values.apply("not", at_most)


def _before_canonical(key: Value) -> Value | None:
    """The number from which JAX has made a key that has only one zero and one NaN."""
    number = _replacing(key, np.nan, "ne")
    x = number and _replacing(number, 0.0, "eq")
    if not (number and x):
        return None
    is_nan, is_zero = key.operands[0], number.operands[0]
    return x if is_nan.operands == (x, x) and is_zero.operands == (x, number.operands[2]) else None


def _replacing(value: Value, constant: float, test: str) -> Value | None:
    """The `x` of `where(test(...), constant, x)`."""
    match value:
        case Apply(arguments=(Apply() as condition, x, Const() as new)) if (
            value.op is OPS["select"]
        ):
            is_same = new.scalar.tobytes() == np.array(constant, new.dtype).tobytes()
            return x if is_same and condition.op is OPS[test] else None
    return None


def _as_ordered_bits(values: Values, x: Value) -> Value:
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = values.apply("bitcast_convert_type", x, dtype=signed)
    last_bit, magnitude = (
        values.const(n, signed) for n in (8 * signed.itemsize - 1, np.iinfo(signed).max)
    )
    is_negative = values.apply("shift_right_arithmetic", bits, last_bit)
    return values.apply("xor", bits, values.apply("and", is_negative, magnitude))
