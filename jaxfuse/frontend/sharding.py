"""How a kernel meets the devices that a program runs on."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxfuse.frontend.backends import Backend
from jaxfuse.frontend.kernel_call import call_kernel
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.planner.steps import KernelStep


class Devices:
    """One device, or one shard under a `shard_map` of all axes: kernels are called as they are."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def veto(self, plan: Plan) -> str | None:
        """Why a plan cannot run on these devices, if it cannot."""
        return None

    def warm_up(self, kernels: Sequence[Kernel]) -> None:
        self.backend.warm_up(kernels)

    def call(self, step: KernelStep, operands: Sequence[Any]) -> list[Any]:
        avals = [var.aval or jax.core.ShapedArray(var.shape, var.dtype) for var in step.results]
        return call_kernel(step.kernel, self.backend, operands, avals)


class _Partitioned(Devices):
    def veto(self, plan: Plan) -> str | None:
        return "XLA partitions it over several devices"


def devices_of(ctx: Any, backend: Backend) -> Devices:
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        whole = set(context.manual_axes) == set(context.mesh.axis_names)
    else:
        whole = getattr(context, "num_devices", 1) == 1
    return Devices(backend) if whole else _Partitioned(backend)
