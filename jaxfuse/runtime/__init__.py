"""From CUDA text to a running kernel: NVRTC, the caches and the FFI launcher."""

from jaxfuse.runtime.binary import Binary
from jaxfuse.runtime.compiler import compile_all
from jaxfuse.runtime.devices import target
from jaxfuse.runtime.ffi import call, fits, register
from jaxfuse.runtime.requirements import missing

__all__ = ["Binary", "call", "compile_all", "fits", "missing", "register", "target"]
