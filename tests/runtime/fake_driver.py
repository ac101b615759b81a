"""Builds the launcher against a fake CUDA driver, and lets XLA's CPU back end call it."""

import ctypes
import subprocess
from pathlib import Path

import jax

from jaxfuse import compat
from jaxfuse.runtime import ffi

SETTINGS = ("device", "arch", "has_context", "load_result", "launch_result", "lacks_function")
LIMITS = ("multiprocessors", "shared_kib", "is_cooperative", "largest_cluster", "cuda_version")
PROGRAM = ("gpus", "record_version", "iterations", "is_captured")
RECORDS = ("loads", "unloads", "loaded_ptx", "large_clusters", "occupancy_queries", "zeroed_bytes")
STAGES = ("late_loads", "nodes", "node_image", "starts_early", "held_contexts")


class State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in SETTINGS + LIMITS + PROGRAM + RECORDS + STAGES),
        ("launch", ctypes.c_int64 * 7),
    )

    def reset(self):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        self.arch, self.has_context = 90, 1
        self.largest_cluster, self.cuda_version = 8, 13000
        self.gpus, self.iterations = 2, 1
        self.multiprocessors, self.shared_kib, self.is_cooperative = 132, 227, 1


def install(folder):
    path = folder / "libfake_driver.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
    command += ["-isystem", jax.ffi.include_dir(), "-I", Path(ffi.__file__).with_name("launcher")]
    command += [f'-DJAXFUSE_DRIVER_LIBRARY="{path}"', Path(__file__).with_suffix(".cc")]
    command += ["-DHAS_RECORD_STAGE"] * compat.HAS_RECORD_STAGE
    subprocess.run([*command, "-o", path, "-ldl"], check=True)
    library = ctypes.CDLL(str(path))
    jax.ffi.register_ffi_target(ffi.TARGET_NAME, jax.ffi.pycapsule(library.fake_launch), "cpu")
    state = State.in_dll(library, "fake_state")
    state.library = library
    return state
