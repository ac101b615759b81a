"""Runs a kernel's plans in NumPy from inside a compiled program."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfuse import compat
from jaxfuse.ir.dtypes import C128, U32
from jaxfuse.ir.plan import Kernel
from jaxfuse.reference.interpreter import run_kernel

_callback_p = Primitive("jaxfuse_numpy")
_callback_p.multiple_results = True
_callback_p.def_abstract_eval(lambda *_, run, avals: avals)


def call_numpy(
    kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """64-bit values cross as pairs of words, since `enable_x64` does not reach XLA's threads."""
    avals = tuple(jax.core.ShapedArray(*_as_words(out.shape, out.dtype)) for out in results)
    worker = _worker()

    # JAX's caches let go of a parameter that is a function, where they would keep a kernel.
    def run(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = zip(arrays, kernel.inputs, strict=True)
        inputs = [np.ascontiguousarray(x).reshape(-1).view(buffer.dtype) for x, buffer in pairs]
        outputs = zip(worker.submit(run_kernel, kernel, inputs).result(), avals, strict=True)
        return tuple(x.reshape(-1).view(aval.dtype).reshape(aval.shape) for x, aval in outputs)

    crossed = _callback_p.bind(*map(_to_words, operands), run=run, avals=avals)
    return [_from_words(x, out.dtype) for x, out in zip(crossed, results, strict=True)]


def _is_wide(dtype: np.dtype) -> bool:
    return dtype == C128 or (dtype.itemsize == 8 and dtype.kind != "c")


def _as_words(shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
    return ((*shape, *[2] * (dtype.itemsize // 8)), U32) if _is_wide(dtype) else (shape, dtype)


def _to_words(x: jax.Array) -> jax.Array:
    if not _is_wide(x.dtype):
        return x
    return lax.bitcast_convert_type(jnp.stack([x.real, x.imag], -1) if x.dtype == C128 else x, U32)


def _from_words(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == C128:
        parts = lax.bitcast_convert_type(x, np.float64)
        return lax.complex(parts[..., 0], parts[..., 1])
    return lax.bitcast_convert_type(x, dtype) if _is_wide(dtype) else x


@functools.cache
def _worker() -> ThreadPoolExecutor:
    """XLA's threads flush subnormals to zero. One started from the caller's thread does not."""
    worker = ThreadPoolExecutor(1, "jaxfuse-numpy")
    worker.submit(int).result()
    return worker


def _lower(ctx: Any, *operands: Any, run: Callable[..., Any], avals: Sequence[Any]) -> Any:
    results, _, _ = compat.emit_python_callback(
        ctx, run, None, list(operands), ctx.avals_in, ctx.avals_out,
        has_side_effect=False, returns_token=False,
    )  # fmt: skip
    return results


mlir.register_lowering(_callback_p, _lower, cacheable=False)
