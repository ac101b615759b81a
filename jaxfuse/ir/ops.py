"""The op table. The planner, both back ends, the op tests and docs/ops.md all derive from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from jaxfuse.ir import numpy_exact as exact
from jaxfuse.ir import numpy_functions as functions
from jaxfuse.ir.device_code import Headers
from jaxfuse.ir.dtypes import BF16, C64, F16, F32, F64, I32, U64, of_kind


@dataclass(frozen=True, eq=False)
class Op:
    """One elementwise operation, with a CUDA form and a NumPy form of the same meaning."""

    name: str
    arity: int
    dtypes: frozenset[np.dtype]  # accepted for the last operand
    cuda: str  # a template: {0}, {1}, ... are the operands and {T} is the result's C type
    header: str
    # Takes operands of one shape, with at least one axis. Its result may be of a wider dtype.
    numpy: Callable[..., np.ndarray] = field(repr=False)
    cost: int = 1  # rough instructions per f32 element
    # How many ulps an f32 result may lie from the correctly rounded one. Unless this is 0, a
    # narrower result may lie 1 ulp from the true value.
    tolerance: float = 0
    complex_tolerance: float = 0  # the same for complex operands, in ulps of the larger part
    preamble: str = ""  # source text that `cuda` needs, for a user's op
    headers: Headers = ()  # the user's own, which that includes
    # A branch-free template for `fast_dtypes`. It clears the bool {ok} where the operands are out
    # of its range, and otherwise gives the same bits as `cuda`.
    fast_path: str | None = None
    fast_dtypes: frozenset[np.dtype] = frozenset()
    reinterprets: bool = False  # the result is the bits of `numpy`'s, not its value

    @property
    def label(self) -> str:
        """Its name, less the digest of its code that a user's op ends in."""
        return self.name.partition("#")[0]

    def cost_in(self, dtype: np.dtype, ends_in_literal: bool) -> int:
        """Its instructions, given the dtype of its last operand and whether that is a literal."""
        if self.name == "abs" and dtype in _COMPLEX:
            return _COMPLEX_ABS
        is_multiplied = self.name in ("div", "rem") and ends_in_literal and dtype in _INTEGER
        return _LITERAL_DIVISION if is_multiplied else self.cost

    def evaluate(self, result_dtype: np.dtype, *arrays: np.ndarray | np.generic) -> np.ndarray:
        """The op's value in NumPy, over operands that broadcast together."""
        shape = np.broadcast_shapes(*(np.shape(array) for array in arrays))
        # On 0-d operands NumPy would return scalars, which have other rules and warnings.
        operands = [np.broadcast_to(array, shape or (1,)) for array in arrays]
        with np.errstate(all="ignore"):
            result = self.numpy(*operands)
            if self.reinterprets:
                return result.view(result_dtype).reshape(shape)
            return exact.convert(result, np.dtype(result_dtype)).reshape(shape)

    def __repr__(self) -> str:
        return f"Op({self.name})"


_INTEGER = of_kind("signed", "unsigned")
_BITS = _INTEGER | of_kind("bool")
_FLOAT = of_kind("float")
_COMPLEX = of_kind("complex")
_INEXACT = _FLOAT | _COMPLEX
_REAL = _INTEGER | _FLOAT
_NUMBER = _INTEGER | _INEXACT
_ORDERED = _BITS | _FLOAT
_ANY = _BITS | _INEXACT
_F32_F64 = frozenset({F32, F64})
_LITERAL_DIVISION = 5  # instructions: of an integer, it is a multiplication and shifts
_COMPLEX_ABS = 24  # instructions

OPS: dict[str, Op] = {}


def _family(stem: str) -> Callable[..., None]:
    """A function that adds the rows of one header. By default a row calls jf::<name>."""

    def row(
        name: str,
        arity: int,
        dtypes: frozenset[np.dtype],
        numpy: Callable[..., np.ndarray],
        cost: int = 1,
        ulps: float = 0,
        *,
        complex_ulps: float = 0,
        calls: str | None = None,
        cuda: str | None = None,
        fast: frozenset[np.dtype] = frozenset(),
        reinterprets: bool = False,
    ) -> None:
        operands = ", ".join(f"{{{index}}}" for index in range(arity))
        OPS[name] = Op(
            name,
            arity,
            dtypes,
            cuda=cuda or f"jf::{calls or name}({operands})",
            header=f"{stem}.cuh",
            numpy=numpy,
            cost=cost,
            tolerance=ulps,
            complex_tolerance=complex_ulps or (8 if ulps else 0),
            fast_path=f"jf::fast_{name}({operands}, {{ok}})" if fast else None,
            fast_dtypes=fast,
            reinterprets=reinterprets,
        )

    return row


_in_f32, _in_f64 = exact.in_float32, functions.in_float64

_row = _family("convert")
_row("convert_element_type", 1, _ANY, np.copy, calls="convert<{T}>")
_row("bitcast_convert_type", 1, _REAL, np.copy, 0, calls="bit_cast<{T}>", reinterprets=True)
_row("real", 1, _COMPLEX, np.real, 0, cuda="({0}).re")
_row("imag", 1, _COMPLEX, np.imag, 0, cuda="({0}).im")
_row("complex", 2, _F32_F64, exact.make_complex, 0, cuda="{T}({0}, {1})")

_row = _family("arithmetic")
_row("add", 2, _NUMBER, _in_f32(np.add))
_row("sub", 2, _NUMBER, _in_f32(np.subtract))
_row("mul", 2, _NUMBER, _in_f32(exact.multiply))
_row("fma", 3, _F32_F64, exact.fma)
_row("fmuladd", 3, _F32_F64, exact.fma, calls="fma")
_row("neg", 1, _NUMBER, np.negative)
_row("conj", 1, _COMPLEX | _F32_F64, np.conj)
_row("square", 1, _NUMBER, _in_f32(exact.square))
_row("one_minus_square", 1, _NUMBER, exact.one_minus_square, 3)
_row("max", 2, _ORDERED, _in_f32(exact.maximum))
_row("min", 2, _ORDERED, _in_f32(exact.minimum))
_row("clamp", 3, _ORDERED, _in_f32(exact.clamp), 2)
_row("select", 3, _ANY, exact.select)
_row("eq", 2, _ANY, _in_f32(np.equal))
_row("ne", 2, _ANY, _in_f32(np.not_equal))
_row("lt", 2, _ORDERED, _in_f32(np.less))
_row("le", 2, _ORDERED, _in_f32(np.less_equal))
_row("gt", 2, _ORDERED, _in_f32(np.greater))
_row("ge", 2, _ORDERED, _in_f32(np.greater_equal))
_row("is_finite", 1, _FLOAT, _in_f32(np.isfinite))

_row = _family("bitwise")
_row("and", 2, _BITS, np.bitwise_and, calls="bit_and")
_row("or", 2, _BITS, np.bitwise_or, calls="bit_or")
_row("xor", 2, _BITS, np.bitwise_xor, calls="bit_xor")
_row("not", 1, _BITS, np.invert, calls="bit_not")
_row("shift_left", 2, _INTEGER, exact.shift_left)
_row("shift_right_logical", 2, _INTEGER, exact.shift_right_logical)
_row("shift_right_arithmetic", 2, _INTEGER, exact.shift_right_arithmetic)
_row("population_count", 1, _INTEGER, exact.population_count, 2)
_row("clz", 1, _INTEGER, exact.count_leading_zeros, 2)
_row("mulhi", 2, _INTEGER, exact.multiply_high, 2)

_row = _family("random")
_row("threefry", 2, frozenset({U64}), exact.threefry, 72)

_row = _family("rounding")
_row("floor", 1, _FLOAT, _in_f32(np.floor), 2)
_row("ceil", 1, _FLOAT, _in_f32(np.ceil), 2)
_row("round_even", 1, _FLOAT, _in_f32(np.rint), 2)
_row("round_away", 1, _FLOAT, _in_f32(exact.round_away), 4)
_row("nextafter", 2, _FLOAT, exact.nextafter, 10)
# Operands: a float, and the widths of the exponent and the mantissa.
_row("reduce_precision", 3, frozenset({I32}), exact.reduce_precision, 8)

_row = _family("division")
_row("div", 2, _NUMBER, _in_f32(exact.divide), 12, fast=frozenset({F32, C64}))
_row("rem", 2, _REAL, _in_f32(exact.remainder), 40)
_row("rsqrt", 1, _FLOAT, _in_f64(lambda x: 1 / np.sqrt(x)), 4, 2)
_row("cbrt", 1, _FLOAT, _in_f64(np.cbrt), 20, 4)

_row = _family("magnitude")
_row("abs", 1, _INEXACT | of_kind("signed"), functions.absolute, complex_ulps=2)
_row("sign", 1, _NUMBER, _in_f32(functions.sign), 2, complex_ulps=4)

_row = _family("power")
_row("sqrt", 1, _INEXACT, _in_f64(functions.sqrt), 9, complex_ulps=4, fast=frozenset({F32}))
# As in JAX, an integer exponent is first rounded to the base's dtype.
_row("pow", 2, _NUMBER, functions.power, 70, 4, cuda="jf::pow({0}, jf::convert<{T}>({1}))")

_row = _family("exponential")
_row("exp", 1, _INEXACT, _in_f64(np.exp), 8, 2)
_row("exp2", 1, _FLOAT, _in_f64(np.exp2), 4, 2)
_row("expm1", 1, _FLOAT, _in_f64(np.expm1), 28, 2)
_row("log", 1, _INEXACT, _in_f64(np.log), 24, 1)
_row("log2", 1, _FLOAT, _in_f64(np.log2), 26, 1)
_row("log1p", 1, _FLOAT, _in_f64(np.log1p), 25, 1)
_row("logaddexp", 2, _FLOAT, _in_f64(np.logaddexp), 40, 4)
_row("logistic", 1, _FLOAT, _in_f64(functions.logistic), 15, 4)
_row("tanh", 1, _INEXACT, _in_f64(np.tanh), 15, 2)

_row = _family("trigonometric")
_row("sin", 1, _INEXACT, _in_f64(np.sin), 19, 2, fast=frozenset({F16, BF16, F32}))
_row("cos", 1, _INEXACT, _in_f64(np.cos), 20, 2, fast=frozenset({F16, BF16, F32}))
_row("tan", 1, _INEXACT, _in_f64(np.tan), 25, 4)
_row("asin", 1, _FLOAT, _in_f64(np.arcsin), 23, 2)
_row("acos", 1, _FLOAT, _in_f64(np.arccos), 24, 2)
_row("atan", 1, _FLOAT, _in_f64(np.arctan), 20, 2)
_row("atan2", 2, _FLOAT, _in_f64(np.arctan2), 45, 3)
_row("sinh", 1, _INEXACT, _in_f64(np.sinh), 25, 3)
_row("cosh", 1, _INEXACT, _in_f64(np.cosh), 15, 2)
_row("asinh", 1, _FLOAT, _in_f64(np.arcsinh), 45, 3)
_row("acosh", 1, _FLOAT, _in_f64(np.arccosh), 45, 4)
_row("atanh", 1, _FLOAT, _in_f64(np.arctanh), 35, 3)

_row = _family("special")
_row("erf", 1, _FLOAT, _in_f64(functions.erf), 24, 2)
_row("erfc", 1, _FLOAT, _in_f64(functions.erfc), 45, 5)
_row("erf_inv", 1, _FLOAT, _in_f64(functions.erf_inv), 23, 5)

_row = _family("gamma")
_row("lgamma", 1, _FLOAT, _in_f64(functions.lgamma), 100, 6)
_row("digamma", 1, _FLOAT, _in_f64(functions.digamma), 48, 5, fast=frozenset({F16, BF16, F32}))
_row("polygamma", 2, _FLOAT, _in_f64(functions.polygamma), 100, 4)
_row("zeta", 2, _FLOAT, _in_f64(functions.zeta), 200, 4)

_row = _family("bessel")
_row("bessel_i0e", 1, _FLOAT, _in_f64(functions.bessel_i0e), 29, 7)
_row("bessel_i1e", 1, _FLOAT, _in_f64(functions.bessel_i1e), 30, 7)


def _half_power(halves: int) -> Op:
    return replace(
        OPS["pow"],
        arity=1,
        dtypes=frozenset({F32}),
        cuda=f"jf::half_power<{halves}>({{0}})",
        numpy=lambda x: functions.power(x, np.full_like(x, halves / 2)),
        cost=10 + 3 * abs(halves),
        fast_path=f"jf::fast_half_power<{halves}>({{0}}, {{ok}})",
        fast_dtypes=frozenset({F32}),
    )


HALF_POWERS = {halves / 2: _half_power(halves) for halves in (-5, -3, -1, 1, 3, 5)}
"""The forms of `pow` for a float32 with one of these literal exponents."""

DIV_BY_REAL = replace(
    OPS["div"],
    dtypes=frozenset({F32}),
    numpy=lambda z, x: exact.divide(z, x.astype(z.dtype)),
    cost=20,
    fast_dtypes=frozenset({F32}),
)
"""The form of `div` for a complex64 over a float32, with the bits of the complex division."""
