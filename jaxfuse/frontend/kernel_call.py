"""The primitive that launches one kernel. It exists only during lowering.

To JAX its results have the full types of the equations that it replaces: weak types, keys,
shardings and varying axes. The back end below it sees plain arrays, and is traced with x64 on,
since partial results can be 64 bits wide in any program.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfuse import compat
from jaxfuse.frontend.backends import Backend
from jaxfuse.ir.dtypes import U32
from jaxfuse.ir.plan import Kernel

_logger = logging.getLogger("jaxfuse.lowering")

_kernel_p = Primitive("jaxfuse_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, avals, **__: avals)


def call_kernel(
    kernel: Kernel, backend: Backend, operands: Sequence[Any], avals: Sequence[Any]
) -> list[Any]:
    """Run a kernel on whole arrays, or on one device's shards where all mesh axes are manual."""
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(plain_type, avals)]

    def launch(*arrays: Any) -> Sequence[Any]:
        _logger.debug("lowering %s", kernel.name, extra={"kernel": kernel})
        return backend.run(kernel, arrays, results)

    return on_plain_arrays(launch, operands, avals)


def on_plain_arrays(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    avals: Sequence[Any],
    partitioned: bool = False,
) -> list[Any]:
    """`function(*operands)` with types `avals`. If `partitioned`, it has a rule for its shards."""
    params = {"function": function, "avals": tuple(avals), "partitioned": partitioned}
    with compat.own_config():
        return list(_kernel_p.bind(*operands, **params))


def plain_type(aval: Any) -> Any:
    if compat.key_impl_name(aval.dtype):
        return jax.core.ShapedArray((*aval.shape, 2), U32)
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _lower(
    ctx: Any, *operands: Any, function: Callable[..., Any], avals: Sequence[Any], partitioned: bool
) -> Any:
    ctx = ctx.replace(
        avals_in=[*map(plain_type, ctx.avals_in)], avals_out=[*map(plain_type, avals)]
    )
    if partitioned:
        ctx = compat.for_custom_partitioning(ctx)
    with compat.own_config():
        return mlir.lower_fun(function)(ctx, *operands)


mlir.register_lowering(_kernel_p, _lower, cacheable=False)
