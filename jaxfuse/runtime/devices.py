"""Which GPU kernels are built for."""

from typing import Any

import jax

from jaxfuse import compat, settings
from jaxfuse.ir.device_limits import FEW_POINTERS, DeviceLimits, common_limits, usual_limits
from jaxfuse.ir.gpu import H100, Gpu
from jaxfuse.runtime import driver, nvrtc

_CAPTURED_LAUNCH_US = 0.8  # that a child graph costs, beyond a plain node


def cuda_devices() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # JAX's way to say that it has no such backend
        return []


def arch_of(device: Any) -> int:
    return int(device.compute_capability.replace(".", ""))


def target_arch() -> int | None:
    """The one that JAXFUSE_CUDA_ARCH names, else the oldest one present, else None.

    Lowering does not know which device will run a program. Code for the oldest runs on all the
    others, through its PTX if need be.
    """
    return settings.cuda_arch() or min(map(arch_of, cuda_devices()), default=None)


def target() -> Gpu | None:
    """A GPU of that architecture, with no more of anything than each device that can run it."""
    arch, present = target_arch(), cuda_devices()
    if arch is None:
        return None
    able = [device for device in present if arch_of(device) >= arch]
    counts = (int(device.core_count) for device in able or present)
    # The launcher records a kernel as a plain node only while it runs on one device.
    is_recorded = compat.HAS_RECORD_STAGE and len(present) <= 1
    return Gpu(
        arch,
        min(counts, default=H100.multiprocessors),
        _limits(arch, able),
        host_launch_us=H100.host_launch_us if is_recorded else _CAPTURED_LAUNCH_US,
    )


def _limits(arch: int, able: list[Any]) -> DeviceLimits | None:
    if not able or driver.library() is None:
        return None
    found = [driver.limits_of(device.local_hardware_id) for device in able]
    if arch not in map(arch_of, able):
        found.append(usual_limits(arch))
    if (compiler := nvrtc.library()) and compiler.version < driver.LARGE_PARAMETERS_FROM:
        found.append(found[0]._replace(pointers=FEW_POINTERS))
    return common_limits(found)
