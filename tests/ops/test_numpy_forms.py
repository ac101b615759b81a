"""The NumPy forms against their referee: each primitive alone in JAX on the CPU."""

import math
import warnings
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxfuse.comparison import AS_WRITTEN
from jaxfuse.ir.dtypes import BF16, C64, C128, F16, F32, F64, I32, U32, U64, kind
from jaxfuse.ir.ops import OPS
from ops import cases


def threefry(key, counter):
    words = (word.astype(U32) for word in (key, key >> 32, counter >> 32, counter))
    low, high = threefry2x32_p.bind(*words)
    return high.astype(U64) << 32 | low


JAX_FORMS = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "round_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lax.select_n,
    "threefry": threefry,
    "log2": jnp.log2,
    "logaddexp": lambda a, b: jnp.logaddexp(a.astype(F64), b.astype(F64)).astype(a.dtype),
    "exp2": lambda x: jnp.exp2(x.astype(F64)).astype(x.dtype),  # before 0.12, exp(x * ln 2)
    "one_minus_square": lambda x: (1 + x) * (1 - x),
}
# XLA rounds these once or twice, by whether the CPU has an instruction. NumPy always does once.
TO_HALF = {(F64, F16), (C128, F16)}
NO_REFEREE = {"fma", "fmuladd"}  # checked against rational arithmetic instead


def in_jax(call, operands):
    name = call.op.name
    if name == "reduce_precision":
        return lax.reduce_precision(operands[0], *(int(x[0]) for x in call.operands[1:]))
    if name == "convert_element_type" and (call.operands[0].dtype, call.dtype) in TO_HALF:
        with np.errstate(all="ignore"):
            return call.operands[0].real.astype(F16)
    if name.endswith("_type"):
        return getattr(lax, name)(*operands, call.dtype)
    function = JAX_FORMS.get(name) or getattr(lax, name)
    if call.op.tolerance and call.dtype.itemsize == 1:  # XLA lacks some functions of fp8
        return function(*(x.astype(F32) for x in operands)).astype(call.dtype)
    if name == "pow" and call.dtype == C64:  # XLA's own angle has too few digits
        return function(*(x.astype(C128) for x in operands)).astype(C64)
    return function(*operands)


def referee(calls):
    program = jax.jit(
        lambda operands: [in_jax(call, x) for call, x in zip(calls, operands)],
        compiler_options={"xla_backend_optimization_level": 0} | AS_WRITTEN,
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        return jax.device_get(program([call.operands for call in calls]))


def flushed(x):
    """Where XLA on the CPU may have a zero: subnormals, and what they can round up to."""
    if kind(x.dtype) == "complex":
        return flushed(x.real) | flushed(x.imag)
    if x.dtype not in (BF16, F32, F64):
        return np.zeros(x.shape, bool)
    return (x != 0) & (np.abs(x) <= ml_dtypes.finfo(x.dtype).smallest_normal)


def beyond_xla(call):
    """Its zeta overflows or underflows on the way, and sums too few terms of a negative base."""
    if call.op.name not in ("digamma", "polygamma", "zeta"):
        return False
    x = call.operands[-1].astype(F64)
    order = call.operands[0].astype(F64) if call.op.arity == 2 else np.zeros_like(x)
    lacks_limit = np.where(order == 0, x == 0, x == np.inf) & (jax.__version_info__ < (0, 12))
    is_regular = np.isfinite(x) & ((x > 0) | (x != np.floor(x)))
    is_inexact = (order > 0) & is_regular & ((x < -4) | (x > 1e38))
    return lacks_limit | is_inexact | (np.isfinite(order) & (order > 30))


def disagreement(call, ours, theirs):
    skipped = np.any([flushed(x) for x in (*call.operands, ours)], axis=0) | beyond_xla(call)
    is_complex = kind(call.operands[0].dtype) == "complex"
    # XLA is free to contract the products of these in its own way.
    contracted = is_complex and call.op.name in ("mul", "div", "square", "one_minus_square")
    if not (cases.tolerance(call) or contracted):
        return ~(cases.identical(ours, theirs) | skipped)
    # This checks what a function means. How accurate it is is checked against float64.
    eps = float(ml_dtypes.finfo(call.dtype).eps)
    rtol = 2 * eps if call.dtype.itemsize < 4 else 512 * eps
    close = np.isclose(ours.astype(C128), theirs.astype(C128), rtol, rtol / 8, equal_nan=True)
    if is_complex:
        close |= ~np.isfinite(ours) & ~np.isfinite(theirs)
        if call.op.name == "pow":  # at zero and infinity XLA gives NaN for some limits that exist
            base, exponent = call.operands
            close |= np.isnan(theirs) & ((base == 0) | np.isinf(base))
            close |= np.abs(exponent) > 1e20  # no digit of the angle is left
    return ~(close | skipped)


@pytest.mark.jax_facing
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_edge_values_match_jax(dtype):
    calls = [call for call in cases.calls(dtype) if call.op.name not in NO_REFEREE]
    report = ""
    for call, theirs in zip(calls, referee(calls)):
        with np.errstate(all="raise"):
            ours = call.op.evaluate(call.dtype, *call.operands)
        assert (call.op, ours.dtype, theirs.dtype) == (call.op, call.dtype, call.dtype)
        with np.errstate(all="ignore"):
            report += cases.describe(call, ours, theirs, 1.0 * disagreement(call, ours, theirs))
    if report:
        pytest.fail(report, pytrace=False)


def test_scalars_and_broadcasts():
    for call in (call for dtype in cases.DTYPES for call in cases.calls(dtype)):
        first, *rest = (x[-1] for x in call.operands)
        scalar = call.op.evaluate(call.dtype, np.asarray(first), *rest)
        grid = call.op.evaluate(call.dtype, np.full((2, 1), first), *(np.full(3, x) for x in rest))
        assert isinstance(scalar, np.ndarray), call.op
        assert (scalar.shape, scalar.dtype) == ((), call.dtype), call.op
        assert grid.shape == (2, 3 if rest else 1), call.op
        assert cases.identical(grid, scalar).all(), call.op


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    a, b = rng.normal(size=(2, 300)).astype(dtype)
    c = np.concatenate([-(a * b)[:100], (a * b)[100:200] * 2.0**info.nmant, b[200:]])
    # Just under a tie, which rounding the product first would land on; then the range's ends.
    hard = [(1 + info.eps, (1 - info.eps) * info.eps / 2, 1 + info.eps), (info.max, 2, -info.max)]
    hard += [(info.tiny, 0.3, info.smallest_subnormal)]
    a, b, c = np.concatenate([np.stack([a, b, c]), np.array(hard, dtype).T], axis=1)
    for x, y, z, got in zip(a, b, c, OPS["fma"].evaluate(dtype, a, b, c)):
        exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
        candidates = got, np.nextafter(got, -info.max), np.nextafter(got, info.max)
        distances = [abs(Fraction(float(each)) - exact) for each in candidates]
        assert distances[0] == min(distances), (x, y, z)


def test_subnormals_are_kept():
    product = OPS["mul"].evaluate(F32, np.float32([2e-38, 1e-40]), np.float32([0.25, 1e10]))
    np.testing.assert_allclose(product, [5e-39, 1e-30], rtol=1e-4)
    assert OPS["sign"].evaluate(F32, np.float32(-1e-45)) == -1
    assert OPS["convert_element_type"].evaluate(I32, np.float32(1e-45)) == 0


@pytest.mark.parametrize("s", [2, 3, 6, 41])
def test_zeta_is_the_sum_of_its_series_where_xla_is_no_referee(s):
    q = np.array([-100.3, -20.7, -9.5, -4.25, 0.9, 7.0])
    bases = q[:, None] + np.arange(10**5)
    terms = np.sign(bases) ** s * np.abs(bases) ** -float(s)  # opposite terms cancel exactly
    rest = (q + 10**5 - 0.5) ** (1 - s) / (s - 1)
    want = [math.fsum(row) for row in terms] + rest
    np.testing.assert_allclose(OPS["zeta"].evaluate(F64, np.float64(s), q), want, rtol=1e-12)
