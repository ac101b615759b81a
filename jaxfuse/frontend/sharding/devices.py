"""Devices on which a kernel is called as it is, or not at all."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from jaxfuse import compat
from jaxfuse.frontend.backends import Backend
from jaxfuse.frontend.kernel_call import call_kernel
from jaxfuse.ir.plan import Kernel
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.refusal import Cause, refusal
from jaxfuse.planner.sequence.steps import KernelStep
from jaxfuse.planner.setting import Target

logger = logging.getLogger("jaxfuse.sharding")

Arrays = Mapping[Var, Any]


class Devices:
    """One device, or one shard under a `shard_map` of all axes."""

    may_fall_back = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.called: list[Kernel] = []

    def target(self) -> Target:
        return Target(self.backend.target, may_fall_back=self.may_fall_back)

    def call(self, step: KernelStep, arrays: Arrays) -> Arrays:
        """The arrays that a step adds to those computed so far."""
        self.called.append(step.kernel)
        avals = [var.aval or jax.core.ShapedArray(var.shape, var.dtype) for var in step.results]
        operands = [read(var, arrays) for var in step.operands]
        return dict(zip(step.results, call_kernel(step.kernel, self.backend, operands, avals)))

    def warm_up(self) -> None:
        """Compile together all that has been called."""
        self.backend.warm_up(self.called)


class NoKernels(Devices):
    def __init__(self, backend: Backend, reason: str) -> None:
        super().__init__(backend)
        self.reason = reason
        logger.info("A fused call is left to XLA: %s.", reason)

    def target(self) -> Target:
        return Target(self.backend.target, refusal(Cause.DEVICES, why=self.reason))


def read(var: Var, arrays: Arrays) -> Any:
    if var.constant is not None:
        return compat.typed_constant(var.constant, var.dtype)
    return arrays[var] if var.size or var in arrays else zeros(var)


def zeros(var: Var) -> Any:
    return compat.instantiate_zeros(compat.Zero(var.aval))
