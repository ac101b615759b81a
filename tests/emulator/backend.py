"""A back end that runs generated kernels on CPU devices, through a test-only FFI handler."""

import contextlib
import ctypes
import functools
import hashlib
import math
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np

from emulator import build
from emulator.launch import run_on_bytes
from jaxfuse.frontend import backends
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.gpu import H100

FFI_TARGET = "jaxfuse_emulated"


class EmulatedBackend(backends.DeviceBackend):
    """Plans and generates code as for an H100, and runs it in the emulator.

    `received` gets (kernel name, operand shapes) for each launch that runs, on each device.
    """

    def __init__(self, sanitize=False):
        super().__init__(H100)
        self.sanitize = sanitize
        self.received = []

    def prepare(self, codes):
        for code in codes:
            build.kernel_library(code, self.sanitize)

    def launch(self, code, operands, results, aliases):
        _register_handler()
        aliases = dict(aliases)
        itemsizes = tuple(array.dtype.itemsize for array in (*operands, *results))
        # Equal launches get equal keys, so that equal programs lower to equal text.
        digest = hashlib.sha256(repr((code, itemsizes, aliases, self.sanitize)).encode()).digest()
        key = int.from_bytes(digest[:7])
        _launches[key] = _Launch(self, code, len(operands), itemsizes, aliases)
        call = jax.ffi.ffi_call(FFI_TARGET, list(results), input_output_aliases=aliases)
        return call(*operands, launch=np.int64(key))


@contextlib.contextmanager
def emulated(sanitize=False):
    """Within it, fused functions run emulated kernels on the CPU. Yields the back end."""
    backend = EmulatedBackend(sanitize)
    choose = backends.choose

    def choose_emulator(platform, fallback):
        return backend if platform == "cpu" else choose(platform, fallback)

    jax.clear_caches()
    try:
        with (
            mock.patch.object(backends, "choose", choose_emulator),
            jax.default_device(jax.local_devices(backend="cpu")[0]),
        ):
            yield backend
    finally:
        jax.clear_caches()


@dataclass(frozen=True)
class _Launch:
    backend: EmulatedBackend
    code: DeviceCode
    operand_count: int
    itemsizes: tuple[int, ...]
    aliases: dict[int, int]

    def run(self, buffers):
        count = self.operand_count
        shapes = [tuple(buffer.dims[: buffer.rank]) for buffer in buffers]
        self.backend.received.append((self.code.name, shapes[:count]))
        sizes = [math.prod(s) * size for s, size in zip(shapes, self.itemsizes, strict=True)]
        inputs = [ctypes.string_at(buffers[i].data, sizes[i]) for i in range(count)]
        sanitize = self.backend.sanitize
        outputs = run_on_bytes(self.code, inputs, sizes[count:], self.aliases, sanitize)
        for buffer, output in zip(buffers[count:], outputs, strict=True):
            ctypes.memmove(buffer.data, output, len(output))


class _Buffer(ctypes.Structure):
    """XLA_FFI_Buffer."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("extension_start", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int64),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
    )


_launches = {}
_messages = []  # keeps each alive until the handler has copied it


@ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.POINTER(_Buffer))
)
def _callback(key, count, buffers):
    try:
        _launches[key].run([buffers[i].contents for i in range(count)])
    except (build.EmulatorError, OSError, KeyError) as error:
        message = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
        _messages.append(message)
        return ctypes.addressof(message)
    return None


@functools.cache
def _register_handler():
    library = ctypes.CDLL(str(build.handler_library()))
    address = ctypes.cast(_callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "callback").value = address
    jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(library.handle), platform="cpu")
