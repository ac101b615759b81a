"""Bounds on a value, enough to tell that the logarithm of a uniform sample is not positive."""

import math

import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.values import Apply, Const, Value

Interval = tuple[float, float]

_DEPTH = 12
_MONOTONE = frozenset(["add", "sub", "mul", "fma", "max", "min", "neg", "floor", "ceil"])


def interval_of(value: Value, depth: int = _DEPTH) -> Interval:
    """The least and the most that a value can be, unless it is a NaN."""
    kind = dtypes.kind(value.dtype)
    widest: Interval = (-math.inf, math.inf)
    if kind == "unsigned":
        widest = 0, np.iinfo(value.dtype).max
    elif kind != "float":
        return widest
    if isinstance(value, Const):
        return widest if value.scalar != value.scalar else (value.scalar.item(),) * 2
    if not isinstance(value, Apply) or not depth:
        return widest
    operands = [interval_of(operand, depth - 1) for operand in value.arguments]
    return (_of_float if kind == "float" else _of_bits)(value, operands) or widest


def _of_bits(value: Apply, operands: list[Interval]) -> Interval | None:
    match value.op.name, [(int(low), int(high)) for low, high in operands if high < math.inf]:
        case "shift_right_logical", [(_, high), (shift, _)]:
            return 0, high >> shift
        case "or", [(low, high), (other_low, other_high)]:
            return max(low, other_low), min(high + other_high, np.iinfo(value.dtype).max)
    return None


def _of_float(value: Apply, operands: list[Interval]) -> Interval | None:
    name, source = value.op.name, value.arguments[0].dtype
    if name == "log":
        return (-math.inf, 0) if operands[0][1] <= 1 else None
    if name in ("abs", "exp", "square", "sqrt"):
        return 0, math.inf
    if not np.isfinite(np.array(operands, float)).all():
        return None
    if name == "bitcast_convert_type" and dtypes.kind(source) == "unsigned":
        low, high = np.array(operands[0], source).view(value.dtype)
        is_positive = operands[0][1] < 1 << (8 * source.itemsize - 1) and np.isfinite(high)
        return (float(low), float(high)) if is_positive else None
    if name not in _MONOTONE:
        return None
    # Rounding keeps order, so the extremes are at the corners.
    corners = value.op.evaluate(value.dtype, *np.ix_(*(np.array(x, value.dtype) for x in operands)))
    return float(corners.min()), float(corners.max())
