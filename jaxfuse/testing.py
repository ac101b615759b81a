"""For users' own test suites: does a fused function give what plain JAX gives?"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse.frontend.comparison import AS_WRITTEN, Comparison

__all__ = ["assert_parity"]

_RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_MOST_REPORTED = 5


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

    Args:
        fun: A fused function, one that calls fused functions, or a plain one to fuse.
        grad: Also compare the gradients of all floating-point arrays among `args`, for a seeded
            random cotangent.
        rtol: By default 1e-10 for float64, 1e-4 for float32, 4e-3 for float16, 2e-2 for bfloat16
            and one unit in the last place for fp8: the loosest that the output's dtype or a
            16-bit argument's calls for.
        atol: By default `rtol` times the output's mean magnitude, which allows for cancellation.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value!r}.")
    transform = _with_gradients if grad else lambda function, _: function
    comparison = Comparison(fun, args, {}, transform, AS_WRITTEN)
    if not comparison.kernels:
        raise AssertionError(
            "Nothing was fused, so there is nothing to compare. jaxfuse.explain gives the reasons "
            'that lie in the function; others are JAXFUSE_DISABLE, fallback="xla" on a CPU, and '
            "what `python -m jaxfuse doctor` finds."
        )
    arrays = comparison.arrays
    fused, plain = comparison.fused(*arrays), comparison.plain(*arrays)
    narrow = [_RTOL[x.dtype.name] for x in arrays if x.dtype in (jnp.float16, jnp.bfloat16)]
    mismatches = [
        f"{name}: {mismatch}"
        for name in plain
        if (mismatch := _mismatch(fused[name], plain[name], rtol, atol, max(narrow, default=0.0)))
    ]
    if mismatches:
        heading = f"{len(mismatches)} of {len(plain)} arrays differ between jaxfuse and jax.jit:"
        raise AssertionError("\n  ".join([heading, *mismatches[:_MOST_REPORTED]]))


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
            name: np.asarray(random.standard_normal(y.shape)).astype(y.dtype)
            for name, y in inexact.items()
        }
        (gradients,) = pullback(cotangents)
        return outputs | {f"gradient of {name}": g for name, g in gradients.items()}

    return both


def _mismatch(
    fused: Any, plain: Any, rtol: float | None, atol: float | None, least_rtol: float
) -> str | None:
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
            if rtol is None:
                info = jnp.finfo(plain.dtype)
                rtol = max(_RTOL.get(info.dtype.name, float(info.eps)), least_rtol)
            if atol is None:
                atol = rtol * float(np.abs(want[finite]).mean()) if finite.any() else 0.0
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
