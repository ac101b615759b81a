"""Back ends that run kernels with forced schedules: on the GPU, or else in the emulator."""

import contextlib
import functools
import re
from dataclasses import replace
from unittest import mock

import numpy as np

import emulator
from emulator import build
from emulator.launch import run_on_bytes
from fuzz.forcing import forced_code
from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.frontend import backends
from jaxfuse.ir.ops import OPS

# Always all of them, so that one precompiled header serves every library.
_HEADERS = sorted(
    {
        "grid.cuh",
        "memory.cuh",
        "records.cuh",
        "reduce_cluster.cuh",
        "scratch.cuh",
        *(op.header for op in OPS.values()),
    }
)
_INCLUDES = "".join(f'#include "{name}"\n' for name in _HEADERS)


@functools.cache
def _words(headers):
    """Outside comments. They tell what a kernel has forgotten to include, which g++ then cannot."""
    text = re.sub(r"//.*", "", "\n".join(text for _, text in headers))
    return set(re.findall(r"\w+", text))


class _Forced:
    """`seed` is that of the program being lowered, and `launches` counts its kernels."""

    seed = launches = 0

    def warm_up(self, kernels):
        """Each kernel's code is made once, when it is launched."""

    def code(self, kernel):
        self.launches += 1
        code = forced_code(kernel, self.seed, self.target)
        missing = set(re.findall(r"jf::(\w+)", code.source)) - _words(code.headers)
        assert not missing, f"{code.name} includes no header for {missing}"
        return code


class OnGpu(_Forced, backends.DeviceBackend):
    def __init__(self):
        super().__init__(runtime.target())

    def running(self):
        return contextlib.nullcontext()


class Emulated(_Forced, emulator.EmulatedBackend):
    """Compiles all the kernels that it has lowered at once, as most of g++'s time is per file."""

    def __init__(self, sanitize):
        super().__init__(sanitize)
        self.pointers = {}  # how many each kernel's code takes

    def launch(self, code, operands, results, aliases):
        self.pointers[code] = len(operands) + len(results)
        return super().launch(code, operands, results, aliases)

    @contextlib.contextmanager
    def running(self):
        """Within it, what has been lowered can run."""
        numbers = {code: number for number, code in enumerate(self.pointers)}
        slots = 1 + max(self.pointers.values(), default=0)
        source = _dispatcher(self.pointers, slots)
        shared = {"name": "any_kernel", "source": source, "headers": included(source)}

        def run(code, inputs, result_sizes, aliases, sanitize):
            padding = slots - self.pointers[code]
            operands = [np.int32(numbers[code]).tobytes(), *[b""] * (padding - 1), *inputs]
            aliases = {operand + padding: result for operand, result in aliases.items()}
            return run_on_bytes(replace(code, **shared), operands, result_sizes, aliases, sanitize)

        first = [replace(code, **shared) for code in list(numbers)[:1]]
        libraries = [build.kernel_library(code, self.sanitize) for code in first]
        with mock.patch("emulator.backend.run_on_bytes", run):
            yield
        for library in libraries:
            library.unlink(missing_ok=True)


def _dispatcher(pointers, slots):
    """One kernel that runs any of several. Its first operand says which; theirs come last."""
    definitions, cases = [], []
    for number, (code, count) in enumerate(pointers.items()):
        body = re.sub(r'#include "\w+\.cuh"|extern "C"', "", code.source)
        definitions.append(f"namespace k{number} {{\n{body}\n}}")
        call = f"emulator::call(k{number}::{code.name}, slots.at + {slots - count})"
        cases.append(f"case {number}: return {call};")
    entry = f"struct Slots {{ void* at[{slots}]; }};\nvoid any_kernel(Slots slots)"
    switch = f"switch (*static_cast<int*>(slots.at[0])) {{ {' '.join(cases)} }}"
    return "\n".join([_INCLUDES, *definitions, f"{entry} {{ {switch} }}"])


def kernel_backend(sanitize):
    return OnGpu() if emulator.has_gpu() else Emulated(sanitize)
