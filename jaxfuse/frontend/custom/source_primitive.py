"""The primitive behind `source_kernel`: what runs on each platform, under vmap and under grad."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jaxfuse import compat, runtime, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.custom import references
from jaxfuse.ir.device_code import DeviceCode


@dataclass(frozen=True, repr=False)
class SourceCall:
    """A hand-written kernel, specialized to one call's shapes and template."""

    code: DeviceCode
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    reference: Callable[..., Any] | None
    options: tuple[tuple[str, Any], ...] = field(compare=False)  # the reference's keywords
    options_key: Hashable  # tells 1 from np.int8(1), which `code` does not
    config: compat.Config  # where the kernel was called

    def __repr__(self) -> str:
        return self.code.name

    def run_reference(self, *operands: jax.Array) -> list[jax.Array]:
        assert self.reference is not None
        with compat.configured(self.config):
            values = jax.tree.leaves(self.reference(*operands, **dict(self.options)))
            values = [x.astype(x.dtype) for x in map(jnp.asarray, values)]  # drops weak types
        if _describe(values) != _describe(self.results):
            raise ValueError(
                f"The reference of kernel {self.code.name} returns {_describe(values)}, "
                f"but `out` is {_describe(self.results)}."
            )
        return values


def _describe(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


source_kernel_p = Primitive("jaxfuse_source_kernel")
source_kernel_p.multiple_results = True


def run(call: SourceCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The kernel's results."""
    if not any(jnp.issubdtype(result.dtype, jnp.inexact) for result in call.results):
        operands = jax.lax.stop_gradient(operands)  # they have no derivative to ask for
    return apply(call, *map(_gathered, operands))


def _gathered(operand: jax.Array) -> jax.Array:
    """The kernel sees all of an array. With Explicit axes, its reference must see the same."""
    sharding = jax.typeof(operand).sharding
    if not any(sharding.spec):
        return operand
    return jax.sharding.reshard(operand, NamedSharding(sharding.mesh, PartitionSpec()))


def with_references(jaxpr: Jaxpr) -> Jaxpr:
    """Each kernel that has a reference replaced by it."""

    def replaced(eqn: Any) -> Any:
        call = eqn.params["call"]
        if call.reference is None:
            return eqn
        avals = [atom.aval for atom in eqn.invars]
        return jaxprs.as_call(
            eqn, compat.trace_flat(call.run_reference, avals, call.reference, None)
        )

    return jaxprs.edit_equations(jaxpr, source_kernel_p, replaced)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply(call: SourceCall, *operands: jax.Array) -> list[jax.Array]:
    return source_kernel_p.bind(*operands, call=call)


@apply.defjvp
def _jvp(call: SourceCall, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    _need_reference(call, "differentiated")
    return apply(call, *primals), jax.jvp(call.run_reference, primals, tangents)[1]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: SourceCall) -> list[Any]:
    _need_reference(call, "transposed")
    return references.transpose(call.run_reference, list(cotangents), operands)


def _need_reference(call: SourceCall, transformed: str) -> None:
    if call.reference is None:
        raise JaxfuseError(
            f"Kernel {call.code.name} cannot be {transformed}: pass reference= to "
            "source_kernel, or wrap the call in jax.custom_vjp."
        )


@functools.lru_cache(maxsize=256)
def _jitted(call: SourceCall) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: source_kernel_p.bind(*operands, call=call))


@source_kernel_p.def_impl
def _run_eagerly(*operands: jax.Array, call: SourceCall) -> list[jax.Array]:
    with jax.disable_jit(False), compat.stage_constants():
        return _jitted(call)(*operands)


@source_kernel_p.def_abstract_eval
def _result_types(*operands: Any, call: SourceCall) -> list[Any]:
    """Inside `shard_map`, a result varies over each mesh axis that any operand varies over."""
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    meshes = (operand.sharding.mesh for operand in operands if not operand.sharding.mesh.empty)
    mesh = next(meshes, jax.sharding.get_abstract_mesh())
    return [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=NamedSharding(mesh, PartitionSpec(*[None] * result.ndim)),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for result in call.results
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: SourceCall
) -> tuple[list[jax.Array], list[int]]:
    """The launch fits one example, so a batch takes the reference, or a launch per example."""
    if call.reference is not None:
        return jax.vmap(call.run_reference, tuple(axes))(*operands), [0] * len(call.results)

    def launch(example: dict[int, jax.Array]) -> list[jax.Array]:
        return apply(call, *(example.get(i, shared) for i, shared in enumerate(operands)))

    batch = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    return jax.lax.map(launch, batch), [0] * len(call.results)


def _lower_for_cuda(ctx: Any, *operands: Any, call: SourceCall) -> Any:
    name = call.code.name
    problem = runtime.missing()
    if call.reference is not None and (problem or settings.disabled()):
        if not settings.disabled():
            if settings.default_fallback() == "error":
                raise JaxfuseError(f"Kernel {name} cannot run. {problem}")
            warnings.warn(f"Hand-written kernels run as their references. {problem}", stacklevel=1)
        return mlir.lower_fun(call.run_reference)(ctx, *operands)
    if problem:
        raise JaxfuseError(f"Kernel {name} cannot run, and has no reference. {problem}")
    target = runtime.target()
    if target is None:
        raise JaxfuseError(
            f"Kernel {name} is being lowered for CUDA with no GPU present. "
            "Name the GPU, for example with JAXFUSE_CUDA_ARCH=90."
        )
    (binary,) = runtime.compile_all([call.code], target.arch)

    def launch(*arrays: jax.Array) -> Sequence[jax.Array]:
        return runtime.call(call.code, binary, arrays, call.results, dict(call.aliases))

    with compat.own_config():
        return mlir.lower_fun(launch)(ctx, *operands)


def _lower_elsewhere(ctx: Any, *operands: Any, call: SourceCall) -> Any:
    refusal = f"Kernel {call.code.name} needs an NVIDIA GPU"
    if call.reference is None:
        raise JaxfuseError(f"{refusal}. To run elsewhere, pass reference= to source_kernel.")
    if settings.default_fallback() == "error" and not settings.disabled():
        raise JaxfuseError(f"{refusal}, and JAXFUSE_FALLBACK=error rules out its reference.")
    return mlir.lower_fun(call.run_reference)(ctx, *operands)


ad.primitive_transposes[source_kernel_p] = _transpose
batching.primitive_batchers[source_kernel_p] = _batch
mlir.register_lowering(source_kernel_p, _lower_for_cuda, platform="cuda")
mlir.register_lowering(source_kernel_p, _lower_elsewhere)
