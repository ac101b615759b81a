"""NumPy forms of the functions that are only approximated: computed in float64, then rounded."""

import importlib
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from jaxfuse.ir.dtypes import C128, F64, is_narrow, kind
from jaxfuse.ir.numpy_exact import Array, convert, make_complex, to_odd_float32


def in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Gives `function` its operands in double precision, and has its result rounded only once."""

    def evaluate(*operands: Array) -> Array:
        dtype = operands[0].dtype
        result = function(*(x.astype(C128 if kind(dtype) == "complex" else F64) for x in operands))
        return to_odd_float32(result) if is_narrow(dtype) else result

    return evaluate


def absolute(x: Array) -> Array:
    return in_float64(np.hypot)(x.real, x.imag) if kind(x.dtype) == "complex" else np.abs(x)


def sign(x: Array) -> Array:
    if kind(x.dtype) != "complex":
        return np.where(x == 0, x, np.sign(x))
    length = absolute(x).astype(x.real.dtype)
    return np.where(length == 0, 0, make_complex(x.real / length, x.imag / length))


def power(base: Array, exponent: Array) -> Array:
    function = _complex_power if kind(base.dtype) == "complex" else np.power
    return in_float64(function)(base, convert(exponent, base.dtype))


def _complex_power(base: Array, exponent: Array) -> Array:
    one = (exponent == 0) | (base == 1)
    zero = (base == 0) & (exponent.real > 0) & (exponent.imag == 0)
    return np.select([one, zero], [1, 0], np.exp(exponent * np.log(base)))


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def sqrt(x: Array) -> Array:
    if kind(x.dtype) == "complex":  # on the branch cut, XLA ignores the sign of a zero
        x = np.where((x.real < 0) & (x.imag == 0), x.real, x)
    return np.sqrt(x)


def _special() -> ModuleType:
    return importlib.import_module("scipy.special")  # slow to import, and few programs need it


def erf(x: Array) -> Array:
    return _special().erf(x)


def erfc(x: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[F64])(x)  # SciPy's errs by over 100 ulps in the tail


def erf_inv(x: Array) -> Array:
    return np.copysign(_special().erfinv(x), x)


def lgamma(x: Array) -> Array:
    result = _special().gammaln(x)
    # SciPy loses digits near the zeros at 1 and 2, where Taylor's series about 2 does not.
    k = np.arange(2, 32)
    series = np.polynomial.Polynomial([0, 1 - np.euler_gamma, *_special().zetac(k) * (-1) ** k / k])
    near_one, near_two = np.abs(x - 1) <= 0.5, np.abs(x - 2) < 0.5
    result[near_one] = series(x[near_one] - 1) - np.log(x[near_one])
    result[near_two] = series(x[near_two] - 2)
    return np.select([np.isinf(x), np.abs(x) < 1e-20], [np.inf, -np.log(np.abs(x))], result)


def digamma(x: Array) -> Array:
    # SciPy's reflection rounds the angle before it takes the tangent.
    fraction = x - np.rint(x)
    size = np.abs(fraction)
    cotangent = np.where(size < 0.25, 1 / np.tan(np.pi * size), np.tan(np.pi * (0.5 - size)))
    reflected = _special().psi(1 - x) - np.copysign(np.pi * cotangent, fraction)
    return np.where(x < 0, np.where(size > 0, reflected, np.nan), _special().psi(x))


def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's, with XLA's values outside the domain and at the poles."""
    is_even = np.fmod(s, 2) == 0
    # The terms with a negative base are those from ceil(q) - q on, less those from 1 - q on.
    up, down = q - np.floor(q), np.ceil(q) - q
    direct, above, below, beyond = (_zeta_of_positive(s, np.abs(a)) for a in (q, up, down, 1 - q))
    odd = np.where(up == down, 0, above - below) + beyond
    cases: list[tuple[Array, Array | float]] = [
        (s == 1, np.inf),
        ((q <= 0) & (q == np.floor(q)), np.where(is_even, np.inf, np.nan)),
        (~((s > 1) & np.isfinite(s) & (q == q)), np.nan),
        (q > 0, direct),
        (s == np.floor(s), np.where(is_even, above + (below - beyond), odd)),
    ]
    return np.select([when for when, _ in cases], [value for _, value in cases], np.nan)


def _zeta_of_positive(s: Array, q: Array) -> Array:
    """SciPy's stops early after a huge first term or for a huge q, and is NaN if it underflows."""
    asymptotic = q ** (1 - s) * (1 / (s - 1) + (0.5 + s / (12 * q)) / q)
    first = q**-s
    is_first = (s > 1e4) & ((first == 0) | ((q + 1) ** -s <= first * 2.0**-60))
    summed = np.where(q < 1, first + _special().zeta(s, q + 1), _special().zeta(s, q))
    return np.select([is_first, q > 1e7], [first, asymptotic], summed)


def polygamma(n: Array, x: Array) -> Array:
    factor = np.where(np.fmod(n, 2) == 0, -1, 1) * _special().gamma(n + 1)
    is_order = (n > 0) & (n == np.floor(n))
    return np.select([n == 0, is_order], [digamma(x + 0.0), factor * zeta(n + 1, x)], np.nan)


def bessel_i0e(x: Array) -> Array:
    return _special().i0e(x)


def bessel_i1e(x: Array) -> Array:
    return np.copysign(_special().i1e(x), x)
