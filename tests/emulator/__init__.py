"""Runs CUDA text on the host, so that generated kernels are tested without a GPU.

Beyond giving results, a launch fails with an `EmulatorError` on a misaligned access, an access
past the end of a buffer, a write to an operand, and a barrier or shuffle that some threads miss.
Results and shared memory start out poisoned. A kernel that works in place or has shared memory runs
twice, with its threads in opposite orders, and must give the same bytes. `sanitize=True` adds ASan
and UBSan.
"""

import importlib

from emulator.build import EmulatorError
from emulator.launch import emulate, has_gpu, run_code

__all__ = ["EmulatorError", "emulate", "has_gpu", "run_code"]


def __getattr__(name):
    # These two need jaxfuse's front end, which tests of bare kernels do without.
    if name in ("EmulatedBackend", "emulated"):
        return getattr(importlib.import_module("emulator.backend"), name)
    raise AttributeError(name)
