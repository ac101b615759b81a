"""Fuse chains, loops and row reductions of JAX programs into single CUDA kernels."""

from jaxfuse import runtime as _runtime
from jaxfuse import testing
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import lowering as _lowering  # noqa: F401 (registers the rules)
from jaxfuse.frontend.custom.elementwise import elementwise
from jaxfuse.frontend.custom.source_kernel import source_kernel
from jaxfuse.frontend.enable import enable
from jaxfuse.frontend.fuse import fuse
from jaxfuse.report.explain import Report, explain
from jaxfuse.timing import Timing, benchmark

__all__ = [
    "JaxfuseError",
    "Report",
    "Timing",
    "benchmark",
    "elementwise",
    "enable",
    "explain",
    "fuse",
    "source_kernel",
    "testing",
]

_runtime.register()  # saved programs hold calls to the launcher, and must run after an import
