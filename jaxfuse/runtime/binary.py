"""A compiled kernel."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property

POINTER_BYTES = 8

_ENTRY = re.compile(rb"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(rb"\.param[^,]*?\.([busf])(\d+)\b[^,\[]*(?:\[(\d+)\])?")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter as its PTX declares it."""

    size: int  # in bytes
    is_float: bool
    is_struct: bool


@dataclass(frozen=True)
class Binary:
    """One kernel's machine code for `arch`, and the PTX from which later GPUs make theirs."""

    name: str
    arch: int
    cubin: bytes = field(repr=False)
    ptx: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """The content hash, by which the launcher knows a kernel that it has loaded."""
        header = f"{self.name} {self.arch} {len(self.cubin)} ".encode()
        return hashlib.sha256(header + self.cubin + self.ptx).hexdigest()

    @cached_property
    def entries(self) -> dict[str, tuple[Parameter, ...]]:
        """The parameters of each `__global__` function in the module, by its symbol."""
        return {
            symbol.decode(): tuple(
                Parameter(int(bits) // 8 * int(length or 1), kind == b"f", bool(length))
                for kind, bits, length in _PARAMETER.findall(parameters)
            )
            for symbol, parameters in _ENTRY.findall(self.ptx)
        }
