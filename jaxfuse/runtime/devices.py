"""Which GPU kernels are built for."""

from typing import Any

import jax

from jaxfuse import settings
from jaxfuse.ir.gpu import H100, Gpu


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
    arch = settings.cuda_arch()
    if arch is None:
        return min(present, default=None)
    matching = (gpu for gpu in present if gpu.arch == arch)
    fewest = min(gpu.multiprocessors for gpu in present or [H100])  # so that a grid fits
    return min(matching, default=Gpu(arch, fewest))
