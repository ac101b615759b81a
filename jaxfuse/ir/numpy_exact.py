"""NumPy forms of the ops whose every bit is defined. Where NumPy differs from XLA, XLA wins."""

from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from jaxfuse.ir.dtypes import BF16, F16, F32, F64, I64, U32, U64, bits_dtype, is_narrow, kind

Array = np.ndarray

# ---- casts ----


def convert(x: Array, dtype: np.dtype) -> Array:
    """XLA's cast: floats saturate into integers, with NaN as 0, and imaginary parts are dropped."""
    if x.dtype == dtype:
        return x
    if kind(x.dtype) == "complex" and kind(dtype) != "complex":
        return convert(x.real, dtype)
    x = _widen(x)
    if is_narrow(dtype):
        # XLA reaches bfloat16 by way of float32, and rounds a float64 to the others only once.
        directly = x.dtype == F64 and dtype != BF16
        return (to_odd_float32(x) if directly else x.astype(F32)).astype(dtype)
    if kind(x.dtype) == "float" and kind(dtype) in ("signed", "unsigned"):
        limits = np.iinfo(dtype)
        too_high, too_low = x >= float(limits.max + 1), x <= float(limits.min)
        result = np.where(too_high | too_low | np.isnan(x), 0, x).astype(dtype)
        result[too_high], result[too_low] = limits.max, limits.min
        return result
    return x.astype(dtype)


def in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Gives `function` narrow floats as float32, from where a second rounding does no harm."""
    return lambda *operands: function(*map(_widen, operands))


def to_odd_float32(x: Array) -> Array:
    """Rounds float64 so that rounding the result to a narrow float is like rounding once."""
    nearest = x.astype(F32)
    return _to_odd(nearest, x - nearest)


def _widen(x: Array) -> Array:
    return x.astype(F32) if is_narrow(x.dtype) else x


def _bits(x: Array) -> Array:
    return x.view(bits_dtype(x.dtype))


def _to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around `nearest + error`, the one whose last bit is set."""
    inexact = (error != 0) & np.isfinite(error)
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((_bits(nearest) - overshot) | inexact).view(nearest.dtype)


# ---- fused multiply-add ----


def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c with one rounding."""
    if a.dtype == F32:
        return _to_odd(*_two_sum(a.astype(F64) * b, c.astype(F64))).astype(F32)
    # Boldo and Melquiond's method: split the sum exactly, and add its small terms rounding to odd.
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(product, c)
    tail = _to_odd(*_two_sum(total_error, product_error))
    split = np.isfinite(tail) & (np.abs(product) > 2.0**-900)
    result = np.where(split & (tail != 0), total + tail, total)
    proper = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(proper & np.isinf(c), c, result)
    hard = proper & np.isfinite(c) & ~split  # the split overflowed or underflowed
    result[hard] = [_rational_fma(*each) for each in zip(a[hard], b[hard], c[hard], strict=True)]
    return result


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_taken = total - a
    return total, (a - (total - b_taken)) + (b - b_taken)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    def halves(x: Array) -> tuple[Array, Array]:
        spread = x * (2.0**27 + 1)
        high = spread - (spread - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _rational_fma(a: float, b: float, c: float) -> float:
    value = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(value)
    except OverflowError:
        return np.inf if value > 0 else -np.inf


# ---- arithmetic ----


def make_complex(re: Array, im: Array) -> Array:
    """Unlike `re + 1j * im`, this keeps infinities and signs of zero."""
    z = np.empty(re.shape, np.result_type(re.dtype, np.complex64))
    z.real, z.imag = re, im
    return z


def multiply(a: Array, b: Array) -> Array:
    if kind(a.dtype) != "complex":
        return a * b
    re = fma(a.real, b.real, -(a.imag * b.imag))
    return make_complex(re, fma(a.real, b.imag, a.imag * b.real))


def square(x: Array) -> Array:
    if kind(x.dtype) != "complex":
        return x * x
    re, im = x.real, x.imag
    diagonal = (np.abs(re) == np.abs(im)) & np.isfinite(re)
    return make_complex(np.where(diagonal, 0, (re - im) * (re + im)), 2 * (re * im))


def one_minus_square(x: Array) -> Array:
    one, wide = np.ones((), _widen(x).dtype), _widen(x)
    return in_float32(multiply)(convert(one + wide, x.dtype), convert(one - wide, x.dtype))


def divide(a: Array, b: Array) -> Array:
    if kind(a.dtype) == "float":
        return a / b
    if kind(a.dtype) == "complex":
        return _divide_complex(a, b)
    return np.where(b == 0, ~np.zeros_like(a), (a - remainder(a, b)) // b)


def remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if kind(a.dtype) == "float" else np.where(b == 0, a, np.fmod(a, b))


def _divide_complex(x: Array, y: Array) -> Array:
    """Smith's method, step for step as in division.cuh."""
    turn = np.abs(y.real) < np.abs(y.imag)
    a, b = np.where(turn, x.imag, x.real), np.where(turn, -x.real, x.imag)
    c, d = np.where(turn, y.imag, y.real), np.where(turn, -y.real, y.imag)
    ratio = d / c
    scale = fma(d, ratio, c)
    quotient = make_complex(fma(b, ratio, a) / scale, fma(-a, ratio, b) / scale)
    lost = np.isnan(quotient.real) & np.isnan(quotient.imag)
    quotient[lost] = _recover_quotient(x[lost], y[lost])
    return quotient


def _recover_quotient(x: Array, y: Array) -> Array:
    def direction(z: Array) -> Array:
        return make_complex(*(np.copysign(np.isinf(part), part) for part in (z.real, z.imag)))

    def times_conjugate(scale: float, p: Array, q: Array) -> Array:
        re, im = p.real * q.real + p.imag * q.imag, p.imag * q.real - p.real * q.imag
        return make_complex(scale * re, scale * im)

    infinity = np.copysign(np.inf, y.real)
    return np.select(
        [y == 0, np.isinf(x) & np.isfinite(y), np.isinf(y) & np.isfinite(x)],
        [
            make_complex(infinity * x.real, infinity * x.imag),
            times_conjugate(np.inf, direction(x), y),
            times_conjugate(0.0, x, direction(y)),
        ],
        complex(np.nan, np.nan),
    )


def maximum(a: Array, b: Array) -> Array:
    """Of two zeros, the larger has the sign bit only if both do."""
    return np.where(a == b, (_bits(a) & _bits(b)).view(a.dtype), np.maximum(a, b))


def minimum(a: Array, b: Array) -> Array:
    return np.where(a == b, (_bits(a) | _bits(b)).view(a.dtype), np.minimum(a, b))


def clamp(low: Array, x: Array, high: Array) -> Array:
    return minimum(maximum(low, x), high)


def select(condition: Array, on_false: Array, on_true: Array) -> Array:
    return np.where(condition, on_true, on_false)


# ---- rounding ----


def round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sign_bit(dtype: np.dtype) -> np.unsignedinteger:
    return bits_dtype(dtype).type(1 << (8 * dtype.itemsize - 1))


def nextafter(start: Array, goal: Array) -> Array:
    a, b = _widen(start), _widen(goal)
    stepped = np.where((a < b) == (a > 0), _bits(start) + 1, _bits(start) - 1)
    least = _bits(goal) & _sign_bit(goal.dtype) | 1
    cases = [np.isnan(a), np.isnan(b) | (a == b), a == 0]
    return np.select(cases, [_bits(start), _bits(goal), least], stepped).view(start.dtype)


def reduce_precision(x: Array, exponent: Array, mantissa: Array) -> Array:
    """Rounds to a format with these field widths and no subnormals."""
    x = x.astype(F16) if x.itemsize == 1 else x  # as XLA does
    own = ml_dtypes.finfo(x.dtype)
    infinity = int(_bits(np.array(np.inf, x.dtype)))
    sign = _bits(x) & _sign_bit(x.dtype)
    code = (_bits(x) ^ sign).astype(U64)

    dropped = np.maximum(own.nmant - mantissa, 0).astype(U64)
    nudge = np.where(dropped > 0, (1 << dropped >> 1) - 1 + (code >> dropped & 1), 0)
    code = (code + nudge) >> dropped << dropped

    power = (code >> own.nmant).astype(I64) - (2 ** (own.nexp - 1) - 1)
    reach = (1 << (np.minimum(exponent, own.nexp) - 1)) - 1
    ranged = np.where(power > reach, infinity, np.where(power <= -reach, 0, code))
    code = np.where(exponent < own.nexp, ranged, code)
    return np.where(np.isnan(x), x, (code.astype(sign.dtype) | sign).view(x.dtype))


# ---- bits ----


def shift_left(x: Array, count: Array) -> Array:
    return (_bits(x) << _bits(count)).view(x.dtype)  # NumPy too gives 0 from the width on


def shift_right_logical(x: Array, count: Array) -> Array:
    return (_bits(x) >> _bits(count)).view(x.dtype)


def shift_right_arithmetic(x: Array, count: Array) -> Array:
    signed = np.dtype(f"i{x.itemsize}")
    places = np.minimum(_bits(count), 8 * x.itemsize - 1).astype(signed)
    return (x.view(signed) >> places).view(x.dtype)


def population_count(x: Array) -> Array:
    return np.bitwise_count(_bits(x))


def count_leading_zeros(x: Array) -> Array:
    smeared = _bits(x)
    for places in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> places
    return np.bitwise_count(~smeared)


def multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the full product."""
    if a.itemsize < 8:
        wide = np.dtype(f"{a.dtype.kind}8")
        return a.astype(wide) * b.astype(wide) >> 8 * a.itemsize
    (a_high, a_low), (b_high, b_low) = (np.divmod(_bits(x), 1 << 32) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    unsigned = a_high * b_high + (first >> 32) + (second >> 32)
    # Read as unsigned, a negative factor is 2^64 too large.
    return unsigned.view(a.dtype) - np.where(a < 0, b, 0) - np.where(b < 0, a, 0)


def threefry(key: Array, counter: Array) -> Array:
    """Threefry-2x32. Word 0 is the low half of the key and result, and the counter's high half."""
    k0, k1 = key.astype(U32), (key >> 32).astype(U32)
    schedule = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    x0, x1 = (counter >> 32).astype(U32) + k0, counter.astype(U32) + k1
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 += x1
            x1 = (x1 << rotation | x1 >> 32 - rotation) ^ x0
        x0 += schedule[group % 3]
        x1 += schedule[(group + 1) % 3] + group
    return x1.astype(U64) << 32 | x0
