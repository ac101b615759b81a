"""NumPy forms of the functions that are only approximated: computed in float64, then rounded."""

from collections.abc import Callable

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


def _from_scipy(name: str) -> Callable[[Array], Array]:
    def evaluate(x: Array) -> Array:
        import scipy.special  # slow to import, and few programs need it

        return getattr(scipy.special, name)(x)

    return evaluate


erf, erfc, erf_inv = _from_scipy("erf"), _from_scipy("erfc"), _from_scipy("erfinv")


def lgamma(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, _from_scipy("gammaln")(x))
