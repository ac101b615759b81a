"""What runs a kernel: a GPU through the FFI launcher, or NumPy through a host callback."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import jax

from jaxfuse import runtime
from jaxfuse.codegen.kernel import generate
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend.host_call import call_numpy
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.gpu import H100, Gpu
from jaxfuse.ir.keys import kernel_key
from jaxfuse.ir.plan import Kernel
from jaxfuse.launch.choose import choose_schedules

Arrays = Sequence[jax.Array]
Results = Sequence[jax.ShapeDtypeStruct]


class NumpyBackend:
    target = H100  # whose plans it runs

    def warm_up(self, kernels: Sequence[Kernel]) -> None:
        """There is nothing to compile."""

    def run(self, kernel: Kernel, operands: Arrays, results: Results) -> Arrays:
        return call_numpy(kernel, operands, results)


class DeviceBackend:
    def __init__(self, target: Gpu) -> None:
        self.target = target

    def warm_up(self, kernels: Sequence[Kernel]) -> None:
        """Compile a program's kernels together, so that distinct ones compile in parallel."""
        self.prepare([self.code(kernel) for kernel in kernels])

    def run(self, kernel: Kernel, operands: Arrays, results: Results) -> Arrays:
        code = self.code(kernel)
        scratch = [jax.ShapeDtypeStruct((code.scratch_bytes,), "uint8")] * bool(code.scratch_bytes)
        return self.launch(code, operands, [*results, *scratch], kernel.aliases)[: len(results)]

    def prepare(self, codes: Sequence[DeviceCode]) -> None:
        runtime.compile_all(codes, self.target.arch)

    def launch(
        self, code: DeviceCode, operands: Arrays, results: Results, aliases: Mapping[int, int]
    ) -> Arrays:
        (binary,) = runtime.compile_all([code], self.target.arch)
        return runtime.call(code, binary, operands, results, aliases)

    def fits(self, code: DeviceCode) -> jax.Array:
        """Whether the device that runs the program can hold all blocks of this kernel at once."""
        (binary,) = runtime.compile_all([code], self.target.arch)
        return runtime.fits(code, binary)

    def code(self, kernel: Kernel) -> DeviceCode:
        return _generate(_ByStructure(kernel), self.target)


class _ByStructure:
    """A kernel that equals any other of the same structure, as those of repeated layers do."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.key = kernel, kernel_key(kernel)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByStructure) and self.key == other.key


@functools.lru_cache(maxsize=256)
def _generate(wrapped: _ByStructure, gpu: Gpu) -> DeviceCode:
    return generate(wrapped.kernel, choose_schedules(wrapped.kernel, gpu))


Backend = NumpyBackend | DeviceBackend


def choose(platform: str, fallback: str) -> Backend | None:
    """The back end for the platform being lowered for. None: all of it runs in XLA."""
    if platform != "cuda":
        if fallback == "error":
            raise JaxfuseError(
                f'fallback="error" allows only CUDA kernels, and this call is for {platform}.'
            )
        return NumpyBackend() if platform == "cpu" and fallback == "numpy" else None
    target = runtime.target()
    problem = runtime.missing() if target else _NO_GPU
    if target and not problem:
        return DeviceBackend(target)
    if fallback == "error":
        raise JaxfuseError(f'fallback="error" allows only CUDA kernels. {problem}')
    _warn_once(f"jaxfuse is leaving everything to XLA. {problem}")
    return None


_NO_GPU = "No NVIDIA GPU is present: set JAXFUSE_CUDA_ARCH (90 for an H100) to lower for one."


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
