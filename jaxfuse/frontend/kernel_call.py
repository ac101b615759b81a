"""The primitive that launches one kernel. It exists only during lowering.

To JAX its results have the full types of the equations that it replaces: weak types, keys,
shardings and varying axes. The back end below it sees plain arrays.
"""

import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfuse.frontend import compat
from jaxfuse.frontend.backends import Backend
from jaxfuse.ir.dtypes import U32
from jaxfuse.ir.plan import Kernel

_logger = logging.getLogger("jaxfuse.lowering")

_kernel_p = Primitive("jaxfuse_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, kernel, backend, avals: avals)


def call_kernel(
    kernel: Kernel, backend: Backend, operands: Sequence[Any], avals: Sequence[Any]
) -> list[Any]:
    """Run a kernel on whole arrays, or on one device's shards where all mesh axes are manual."""
    return list(_kernel_p.bind(*operands, kernel=kernel, backend=backend, avals=tuple(avals)))


def _plain(aval: Any) -> Any:
    if compat.key_impl_name(aval.dtype):
        return jax.core.ShapedArray((*aval.shape, 2), U32)
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _lower(ctx: Any, *operands: Any, kernel: Kernel, backend: Backend, avals: Sequence[Any]) -> Any:
    _logger.debug("lowering %s", kernel.name, extra={"kernel": kernel})
    ctx = ctx.replace(avals_in=[*map(_plain, ctx.avals_in)], avals_out=[*map(_plain, avals)])
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
    return mlir.lower_fun(lambda *arrays: backend.run(kernel, arrays, results))(ctx, *operands)


mlir.register_lowering(_kernel_p, _lower, cacheable=False)
