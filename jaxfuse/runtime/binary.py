"""A compiled kernel."""

import hashlib
import math
import re
from dataclasses import dataclass, field
from functools import cached_property

from jaxfuse.runtime import machine_code

POINTER_BYTES = 8

_ENTRY = re.compile(rb"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_BOUND = re.compile(rb"\.maxntid\s+([\d, ]+)")
_SHARED_ARRAY = re.compile(rb"^\s+\.shared\s+\.align\s+\d+\s+\.b8\s+[\w$]+\[(\d+)\]", re.MULTILINE)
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

    @property
    def most_threads(self) -> int | None:
        """What its `__launch_bounds__` allow a block."""
        bound = _BOUND.search(self._own_ptx.partition(b"{")[0])
        return math.prod(map(int, bound[1].split(b","))) if bound else None

    @property
    def static_shared_bytes(self) -> int:
        """Those of the arrays that only this kernel uses, so at most all that it needs."""
        return sum(map(int, _SHARED_ARRAY.findall(self._own_ptx)))

    @cached_property
    def waits_for_predecessors(self) -> bool:
        """Whether its cubin may start before the kernel ahead of it has ended, as XLA's do."""
        waits = b"griddepcontrol.wait" in self.ptx
        return waits and machine_code.first_waits(self.cubin, self.name, self.arch)

    @cached_property
    def _own_ptx(self) -> bytes:
        entry = next(each for each in _ENTRY.finditer(self.ptx) if each[1].decode() == self.name)
        return self.ptx[entry.end() :].partition(b".entry")[0]
