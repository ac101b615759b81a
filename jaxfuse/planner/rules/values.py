"""Makes the values of one plan, each only once, and keeps index arithmetic symbolic."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Affine, Axis, Position
from jaxfuse.ir.code_size import value_size
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.ops import DIV_BY_REAL, OPS, Op
from jaxfuse.ir.values import (
    Apply,
    Buffer,
    Computed,
    Const,
    Index,
    Load,
    Moment,
    Monoid,
    NonNegative,
    Prefix,
    Reduce,
    Value,
    axes_of,
)
from jaxfuse.planner import limits

_NOWHERE: frozenset[Axis] = frozenset()
_SMALL = 1 << 30  # sums and products beyond it are arithmetic, not indexing
_USUAL_SIZE = 3  # of a value's code

_COMPARISONS: dict[str, Callable[[Affine], tuple[Affine, ...]]] = {
    "ge": lambda difference: (difference,),
    "gt": lambda difference: (difference - 1,),
    "le": lambda difference: (-difference,),
    "lt": lambda difference: (-difference - 1,),
    "eq": lambda difference: (difference, -difference),
}


class Values:
    def __init__(self) -> None:
        self._made: dict[Hashable, Value] = {}
        self._code_size = 0

    @property
    def weight(self) -> int:
        """How many values there are, with a costly one counted as several."""
        return max(len(self._made), self._code_size // _USUAL_SIZE)

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = made = make()
            self._code_size += value_size(made) if isinstance(made, Apply) else 0
        return self._made[key]

    def const(self, value: Any, dtype: np.dtype) -> Const:
        scalar = np.asarray(value).astype(dtype).flat[0]
        made = self._once((dtype, scalar.tobytes()), lambda: Const(dtype, _NOWHERE, scalar))
        assert isinstance(made, Const)
        return made

    def index(self, affine: Affine, dtype: np.dtype) -> Value:
        if affine.is_constant:
            return self.const(affine.offset, dtype)
        return self._once((dtype, affine), lambda: Index(dtype, affine.axes, affine))

    def holds(self, checks: Iterable[Affine]) -> Value:
        """Whether every check is at least zero."""
        return self.all(self._non_negative(check) for check in checks if check.lo < 0)

    def _non_negative(self, check: Affine) -> Value:
        if check.hi < 0:
            return self.const(False, BOOL)
        return self._once((NonNegative, check), lambda: NonNegative(BOOL, check.axes, check))

    def all(self, conditions: Iterable[Value]) -> Value:
        terms = list(conditions) or [self.const(True, BOOL)]
        return reduce(lambda a, b: self.apply("and", a, b), terms)

    def load(self, buffer: Buffer, position: Position, after: Moment | None = None) -> Value:
        axes = axes_of(position) | (after.axes if after else _NOWHERE)
        return self._once(
            (buffer, position, after), lambda: Load(buffer.dtype, axes, buffer, position, after)
        )

    def reduce(self, monoid: Monoid, operand: Value, over: frozenset[Axis]) -> Value:
        axes = operand.axes - over
        made = (monoid, operand, over)
        return self._once(made, lambda: Reduce(operand.dtype, axes, monoid, operand, over))

    def prefix(self, monoid: Monoid, operand: Value, over: frozenset[Axis], reverse: bool) -> Value:
        made = (monoid, operand, over, reverse)
        return self._once(made, lambda: Prefix(operand.dtype, operand.axes | over, *made))

    def by_halves(self, monoid: Monoid, terms: Sequence[Value]) -> Value:
        """Combines the totals of the first and the second half, which so can overlap."""
        if len(terms) == 1:
            return terms[0]
        halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        return self.apply(monoid.op, *(self.by_halves(monoid, half) for half in halves))

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.apply("convert_element_type", value, dtype=dtype)

    def select(self, condition: Value, on_true: Value, on_false: Value) -> Value:
        if isinstance(condition, Const):
            return on_true if condition.scalar else on_false
        if on_true is on_false:
            return on_true
        return self.apply("select", condition, on_false, on_true)

    def apply(self, op: Op | str, *arguments: Value, dtype: np.dtype | None = None) -> Value:
        """The result has the last argument's dtype, unless `dtype` says otherwise."""
        known = OPS[op] if isinstance(op, str) else op
        result = arguments[-1].dtype if dtype is None else dtype
        axes = _NOWHERE.union(*(argument.axes for argument in arguments))
        return self._folded(known, arguments, result) or self._once(
            (known, arguments, result), lambda: Apply(result, axes, known, arguments)
        )

    def clamped(self, value: Value, limit: int) -> Affine:
        """An integer value as an index in `[0, limit]`."""
        affine = affine_of(value)
        if affine is not None and affine.is_constant:
            return Affine(min(max(affine.offset, 0), limit))
        if affine is not None and affine.lo >= 0 and affine.hi <= limit:
            return affine
        limit = min(limit, np.iinfo(value.dtype).max)
        value = self.apply("max", value, self.const(0, value.dtype))
        return Affine.of(Computed(self.apply("min", value, self.const(limit, value.dtype)), limit))

    def _folded(self, op: Op, arguments: tuple[Value, ...], dtype: np.dtype) -> Value | None:
        """Decide what can be decided about indices, so that `x[i]` becomes an affine access."""
        if op is not OPS.get(op.name):
            return None
        if dtype == BOOL and op.name in ("and", "or"):
            for known, other in (arguments, arguments[::-1]):
                if isinstance(known, Const):
                    return other if bool(known.scalar) == (op.name == "and") else known
        if op.name == "convert_element_type" and isinstance(arguments[0], Const):
            source = arguments[0].scalar
            if source == 0 or dtypes.kind(source.dtype) != "float":  # no subnormal to lose
                return self.const(op.evaluate(dtype, np.asarray(source)), dtype)
        if op.name == "div" and (factor := _exact_reciprocal(arguments[1])) is not None:
            return self.apply("mul", arguments[0], self.const(factor, dtype))
        if op.name == "div" and dtype == dtypes.C64 and (real := self._as_real(arguments[1])):
            return self.apply(DIV_BY_REAL, arguments[0], real, dtype=dtype)
        if not all(isinstance(argument, Const | Index) for argument in arguments):
            return None
        affines = [affine for a in arguments if (affine := affine_of(a)) is not None]
        if len(affines) != len(arguments):
            return None
        if op.name in _COMPARISONS:
            checks = _COMPARISONS[op.name](affines[0] - affines[1])
            decided = all(c.lo >= 0 for c in checks) or any(c.hi < 0 for c in checks)
            return self.holds(checks) if decided else None
        result = _index_arithmetic(op.name, *affines)
        if result is None or not dtypes.is_integer(dtype):
            return None
        if result.weight > limits.PLACED_WEIGHT:
            return None
        bounds = np.iinfo(dtype)
        fits = max(bounds.min, -_SMALL) <= result.lo and result.hi <= min(bounds.max, _SMALL)
        return self.index(result, dtype) if fits else None

    def _as_real(self, z: Value) -> Value | None:
        """The float32 that a complex64 was widened from."""
        if isinstance(z, Const) and z.scalar.imag == 0 and not np.signbit(z.scalar.imag):
            return self.const(z.scalar.real, dtypes.F32)
        is_widened = isinstance(z, Apply) and z.op is OPS["convert_element_type"]
        return z.operands[0] if is_widened and z.operands[0].dtype == dtypes.F32 else None


def affine_of(value: Value) -> Affine | None:
    """An integer value as an index expression, if it is one."""
    if not dtypes.is_integer(value.dtype):
        return None
    if isinstance(value, Const):
        return Affine(int(value.scalar))
    if isinstance(value, Index):
        bounds = np.iinfo(value.dtype)
        wraps = value.affine.lo < bounds.min or value.affine.hi > bounds.max
        return None if wraps else value.affine
    return None


def is_false(value: Value) -> bool:
    return isinstance(value, Const) and not value.scalar


def _exact_reciprocal(divisor: Value) -> float | None:
    """That of a power of two, if neither is near the ends of its range."""
    if not isinstance(divisor, Const) or divisor.dtype not in (dtypes.F32, dtypes.F64):
        return None
    mantissa, exponent = math.frexp(divisor.scalar.item())
    return 1 / divisor.scalar.item() if abs(mantissa) == 0.5 and abs(exponent) < 64 else None


def _index_arithmetic(name: str, a: Affine, *others: Affine) -> Affine | None:
    match name, others:
        case "convert_element_type", ():
            return a
        case "neg", ():
            return -a
        case "add", (b,):
            return a + b
        case "sub", (b,):
            return a - b
        case "mul", (b,) if a.is_constant or b.is_constant:
            return b * a.offset if a.is_constant else a * b.offset
        case "div" | "rem", (b,) if a.lo >= 0 and b.is_constant and b.offset > 0:
            return divmod(a, b.offset)[name == "rem"]
        case "max" | "min", (b,) if (a - b).lo >= 0 or (a - b).hi <= 0:
            return a if ((a - b).lo >= 0) == (name == "max") else b
    return None
