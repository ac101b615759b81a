"""For users' own test suites: does a fused function give what plain JAX gives?"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse import compat
from jaxfuse.comparison import AS_WRITTEN, Comparison
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.custom.elementwise_primitive import elementwise_p
from jaxfuse.frontend.lowering import regardless_of_profit
from jaxfuse.report.explain import explain

__all__ = ["assert_parity"]

_RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_MOST_REPORTED = 5
_GRADIENT = "gradient of "
_OUTLIER = 1000  # times the median


def assert_parity(
    fun: Callable[..., Any],
    *args: Any,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Asserts that `fun(*args)` runs as fused kernels, and gives what plain `jax.jit` gives.

    A float passes if `|fused - plain| <= atol + rtol * |plain|`. NaNs and infinities must be in the
    same places, and integers and booleans must be equal. No argument is donated or changed.
    If no kernel would pay at these sizes, those that other sizes get are compared.

    Args:
        fun: A fused function, one that calls fused functions, or a plain one to fuse.
        grad: Also compare the gradients of all floating-point arrays among `args`, for a seeded
            random cotangent.
        rtol: By default 1e-10 for float64, 1e-4 for float32, 4e-3 for float16, 2e-2 for bfloat16
            and one unit in the last place for fp8: the loosest that the output's dtype or a
            16-bit argument's calls for.
        atol: By default `rtol` times the output's usual magnitude, which allows for cancellation.
            A gradient that is all below 1e-4 (or `rtol`, if less) of another counts as zero.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value!r}.")
    transform = _with_gradients if grad else lambda function, _: function
    comparison = Comparison(fun, args, {}, transform, AS_WRITTEN)
    if not comparison.kernels:  # a test must not start to fail because an estimate has changed
        with regardless_of_profit():
            comparison = Comparison(fun, args, {}, transform, AS_WRITTEN)
    if not comparison.kernels:
        raise AssertionError(
            "Nothing was fused, so there is nothing to compare. jaxfuse.explain gives the reasons "
            'that lie in the function; others are JAXFUSE_DISABLE, fallback="xla" or a '
            "source_kernel on a CPU, and what `python -m jaxfuse doctor` finds."
        )
    if jaxprs.holds(comparison.jaxpr, elementwise_p):
        _warn_of_unused_cuda(fun, args)
    arrays = comparison.arrays
    fused, plain = comparison.fused(*arrays), comparison.plain(*arrays)
    narrow = [_RTOL[x.dtype.name] for x in arrays if x.dtype in (jnp.float16, jnp.bfloat16)]
    least_rtol = max(narrow, default=0.0)
    gradients = {name for name in plain if name.startswith(_GRADIENT)}
    largest = max((_usual_magnitude(plain[name]) for name in gradients), default=0.0)
    mismatches = []
    for name in plain:
        tolerance = _Tolerance(rtol, atol, least_rtol, largest if name in gradients else 0.0)
        if mismatch := _mismatch(fused[name], plain[name], tolerance):
            mismatches.append(f"{name}: {mismatch}")
    if mismatches:
        heading = f"{len(mismatches)} of {len(plain)} arrays differ between jaxfuse and jax.jit:"
        raise AssertionError("\n  ".join([heading, *mismatches[:_MOST_REPORTED]]))


def _warn_of_unused_cuda(fun: Callable[..., Any], args: tuple[Any, ...]) -> None:
    for left in explain(fun, *args).left_to_xla:
        if left.primitive == elementwise_p.name:
            warnings.warn(
                f"The CUDA of your op at {left.line} is not compared, as its reference runs on "
                f"both sides: {left.reason}. Test the op by itself.",
                stacklevel=3,
            )


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _with_gradients(function: Callable[..., Any], arrays: dict[str, Any]) -> Callable[..., Any]:
    varied = [name for name, array in arrays.items() if _is_inexact(array)]

    def both(*values: Any) -> dict[str, Any]:
        inputs = dict(zip(arrays, values))

        def differentiable(part: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
            outputs = function(*(inputs | part).values())
            return {name: y for name, y in outputs.items() if _is_inexact(y)}, outputs

        part = {name: inputs[name] for name in varied}
        inexact, pullback, outputs = jax.vjp(differentiable, part, has_aux=True)
        if not (varied and inexact):
            raise ValueError(
                "grad=True needs a floating-point array among the arguments, and one in the result."
            )
        random = np.random.default_rng(0)
        cotangents = {
            name: compat.typed_constant(random.standard_normal(y.shape), y.dtype)
            for name, y in inexact.items()
        }
        (gradients,) = pullback(cotangents)
        return outputs | {_GRADIENT + name: g for name, g in gradients.items()}

    return both


@dataclass(frozen=True)
class _Tolerance:
    """What the user gave, and what the defaults go by."""

    rtol: float | None = None
    atol: float | None = None
    least_rtol: float = 0.0
    beside: float = 0.0  # for a gradient, the usual magnitude of the largest of them

    def of(self, plain: Any) -> tuple[float, float]:
        info = jnp.finfo(plain.dtype)
        own = max(_RTOL.get(info.dtype.name, float(info.eps)), self.least_rtol)
        rtol = own if self.rtol is None else self.rtol
        if self.atol is not None:
            return rtol, self.atol
        # A gradient that cancels exactly, as that of a bias before a norm does, is only noise.
        noise = min(rtol, _RTOL["float32"]) * self.beside
        is_noise = _magnitudes(plain).max(initial=0.0) < noise
        return rtol, noise if is_noise else rtol * _usual_magnitude(plain)


def _magnitudes(array: Any) -> np.ndarray:
    magnitudes = np.abs(np.asarray(array)).astype(np.float64)
    return magnitudes[np.isfinite(magnitudes)]


def _usual_magnitude(array: Any) -> float:
    """The mean, but for what dwarfs the rest, such as the -1e9 of a mask."""
    magnitudes = _magnitudes(array)
    ordinary = magnitudes[(magnitudes > 0) & (magnitudes < magnitudes.max(initial=0.0))]
    if ordinary.size:
        magnitudes = magnitudes[magnitudes <= _OUTLIER * np.median(ordinary)]
    return float(magnitudes.mean()) if magnitudes.size else 0.0


def _mismatch(fused: Any, plain: Any, tolerance: _Tolerance) -> str | None:
    """Describes how two arrays differ, if they do."""
    if (fused.shape, fused.dtype) != (plain.shape, plain.dtype):
        return f"{jax.typeof(fused).str_short()} in place of {jax.typeof(plain).str_short()}"
    if jnp.issubdtype(plain.dtype, jax.dtypes.prng_key):
        fused, plain = jax.random.key_data(fused), jax.random.key_data(plain)
    got, want = np.asarray(fused), np.asarray(plain)
    wide = np.complex128 if jnp.iscomplexobj(plain) else np.float64
    with np.errstate(all="ignore"):
        error = np.abs(got.astype(wide) - want.astype(wide))
        if _is_inexact(plain):
            got, want = got.astype(wide), want.astype(wide)
            finite = np.isfinite(want)
            rtol, atol = tolerance.of(plain)
            allowed = atol + rtol * np.abs(want)
            same = (got == want) | (np.isnan(got) & np.isnan(want))
            wrong = ~(same | (finite & (error <= allowed)))
            excess, limit = error / allowed, f"rtol={rtol:.3g}, atol={atol:.3g}"
        else:
            wrong, excess, limit = got != want, error, "exact"
    if not wrong.any():
        return None
    badness = np.where(wrong, np.nan_to_num(excess, nan=np.inf, posinf=np.inf), -1)
    worst = np.unravel_index(np.argmax(badness), want.shape)
    return (
        f"{wrong.sum()} of {wrong.size} elements differ ({plain.dtype}, {limit}). The worst is "
        f"at {[int(i) for i in worst]}: jaxfuse gives {np.asarray(fused)[worst]!s} and jax.jit "
        f"{np.asarray(plain)[worst]!s}, an error of {error[worst]:.3g}."
    )
