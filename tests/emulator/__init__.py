"""Runs CUDA text on the host, so that generated kernels are tested without a GPU.

Beyond giving results, a launch fails with an `EmulatorError` on a misaligned access, an access
past the end of a buffer, a write to an operand, and a barrier or shuffle that some threads miss.
Results and shared memory start out poisoned. A kernel that works in place, has shared memory or has
teams of several blocks runs twice, with its threads in opposite orders, and must give the same
bytes in all results but its scratch. `sanitize=True` adds ASan and UBSan.
"""

import contextlib

from emulator.backend import EmulatedBackend, emulated
from emulator.build import EmulatorError
from emulator.launch import emulate, has_gpu, run_code

__all__ = [
    "EmulatedBackend",
    "EmulatorError",
    "emulate",
    "emulated",
    "has_gpu",
    "kernels",
    "run_code",
]


def kernels(**options):
    """A context in which generated kernels run: on the GPU, or else emulated."""
    return contextlib.nullcontext() if has_gpu() else emulated(**options)
