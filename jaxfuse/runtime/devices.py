"""Which GPU kernels are built for."""

from dataclasses import replace
from typing import Any

import jax

from jaxfuse import compat, settings
from jaxfuse.ir.gpu import H100, Gpu

_CAPTURED_LAUNCH_US = 0.8  # that a child graph costs, beyond a plain node


def cuda_devices() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # JAX's way to say that it has no such backend
        return []


def target() -> Gpu | None:
    """The GPU that JAXFUSE_CUDA_ARCH names, else the oldest one present, else None.

    Lowering does not know which device will run a program. Code for the oldest runs on all the
    others, through its PTX if need be.
    """
    present = [
        Gpu(int(device.compute_capability.replace(".", "")), int(device.core_count))
        for device in cuda_devices()
    ]
    arch = settings.cuda_arch() or min((gpu.arch for gpu in present), default=None)
    if arch is None:
        return None
    matching = (gpu for gpu in present if gpu.arch == arch)
    fewest = min(gpu.multiprocessors for gpu in present or [H100])  # so that a grid fits
    # The launcher records a kernel as a plain node only while it runs on one device.
    is_recorded = compat.HAS_RECORD_STAGE and len(present) <= 1
    gpu = min(matching, default=Gpu(arch, fewest))
    return replace(gpu, host_launch_us=0.0 if is_recorded else _CAPTURED_LAUNCH_US)
