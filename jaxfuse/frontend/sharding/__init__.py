"""How a kernel meets the devices that a program runs on."""

from typing import Any

import jax

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend.backends import Backend, DeviceBackend
from jaxfuse.frontend.sharding.auto import AutoDevices
from jaxfuse.frontend.sharding.devices import Devices, NoKernels
from jaxfuse.frontend.sharding.explicit import ExplicitDevices

__all__ = ["PARTLY_MANUAL", "Devices", "devices_of"]

PARTLY_MANUAL = "only some axes of the mesh are manual"


def devices_of(ctx: Any, jaxpr: Jaxpr, backend: Backend) -> Devices:
    """The way to call the kernels of `jaxpr` in the context that it is lowered in."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        if set(context.manual_axes) == set(context.mesh.axis_names):
            return Devices(backend)
        return NoKernels(backend, PARTLY_MANUAL)
    count = getattr(context, "num_devices", 1)
    if count == 1:
        return Devices(backend)
    if (mesh := _explicit_mesh(jaxpr)) is not None:
        return ExplicitDevices(backend, mesh)
    if not isinstance(backend, DeviceBackend):
        return NoKernels(backend, "the NumPy path cannot follow the shardings of Auto axes")
    if ctx.module_context.lowering_parameters.for_export:
        return NoKernels(backend, "an exported program cannot choose its shards while it compiles")
    if not compat.flag("jax_use_shardy_partitioner"):
        return NoKernels(backend, "Auto axes need jax_use_shardy_partitioner")
    return AutoDevices(backend, count)


def _explicit_mesh(jaxpr: Jaxpr) -> Any:
    """The mesh, if the types alone say how every array is sharded."""
    avals = (*jaxpr.in_avals, *jaxpr.out_avals)
    meshes = {aval.sharding.mesh for aval in avals if isinstance(aval, jax.core.ShapedArray)}
    match [mesh for mesh in meshes if not mesh.empty]:
        case [mesh] if mesh.are_all_axes_explicit:
            return mesh
    return None
