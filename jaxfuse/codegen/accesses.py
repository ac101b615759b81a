"""Merges a thread's loads and stores of neighbouring elements into wide ones.

It looks only at addresses. Whether neighbours come from neighbouring points, from the steps of a
loop or from different nodes makes no difference.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from jaxfuse.codegen.writer import Guards, Writer, offset_from
from jaxfuse.ir.affine import Affine
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.plan import Buffer
from jaxfuse.launch.traffic import WIDEST_ACCESS


@dataclass(frozen=True)
class Element:
    buffer: Buffer
    offset: Affine
    guards: frozenset[Affine]


@dataclass(frozen=True)
class Access:
    """`members[k]` is the element `k` places after `start`. A load may skip some."""

    buffer: Buffer
    start: Affine
    width: int
    members: dict[int, Element]

    @property
    def c_type(self) -> str:
        element = C_TYPES[self.buffer.dtype]
        return element if self.width == 1 else f"jf::Pack<{element}, {self.width}>"


def merged(elements: Iterable[Element], skipping: bool) -> Iterator[Access]:
    """The widest aligned accesses that cover the elements, each once."""
    lines: dict[Hashable, dict[int, Element]] = {}
    for element in dict.fromkeys(elements):
        layer, offset = 0, element.offset.offset  # one address can come under several guards
        while offset in lines.setdefault((element.buffer, element.offset - offset, layer), {}):
            layer += 1
        lines[element.buffer, element.offset - offset, layer][offset] = element
    for line in lines.values():
        sample = next(iter(line.values()))
        buffer, base = sample.buffer, sample.offset - sample.offset.offset
        width = WIDEST_ACCESS // buffer.dtype.itemsize
        while line:
            # An aligned window lies wholly in a buffer of whole windows if any of it does.
            needed = max(2, width // 2) if skipping and buffer.size % width == 0 else width
            for start in dict.fromkeys(offset - offset % width for offset in line):
                members = {k: line[start + k] for k in range(width) if start + k in line}
                if width == 1 or (base.alignment % width == 0 and len(members) >= needed):
                    yield Access(buffer, base + start, width, members)
                    for k in members:
                        del line[start + k]
            width //= 2


class Memory:
    def __init__(self, writer: Writer, pointers: dict[Buffer, str]) -> None:
        self.writer, self.pointers = writer, pointers

    def load(self, access: Access) -> str:
        """An expression for the access, which is zero where a guard fails."""
        if access.width == 1:
            whole = self._element(access, 0)
        else:
            whole = f"jf::load<{access.width}>({self.address(access)})"
        guards, uniform = self._guards(access)
        if guards == frozenset():
            return whole
        condition, zero = self.writer.condition(guards), f"{C_TYPES[access.buffer.dtype]}{{}}"
        if uniform:
            return f"{condition} ? {whole} : {access.c_type}{{}}"
        pieces = [zero] * access.width
        for k, member in access.members.items():
            inside = self.writer.condition(member.guards)
            pieces[k] = f"{inside} ? {self._element(access, k)} : {zero}"
        return f"{condition} ? {whole} : jf::pack({', '.join(pieces)})"

    def store(self, access: Access, values: dict[Element, str]) -> None:
        stored = [values[member] for member in access.members.values()]
        if access.width == 1:
            whole = f"{self._element(access, 0)} = {stored[0]};"
        else:
            whole = f"jf::store({self.address(access)}, jf::pack({', '.join(stored)}));"
        guards, uniform = self._guards(access)
        condition = self.writer.condition(guards)
        self.writer.line_if(condition, whole)
        if not uniform:
            with self.writer.block("else"):
                for k, member in access.members.items():
                    inside = self.writer.condition(member.guards)
                    self.writer.line_if(inside, f"{self._element(access, k)} = {stored[k]};")

    def prefetch(self, access: Access) -> None:
        condition = self.writer.condition(self._guards(access)[0])
        self.writer.line_if(condition, f"jf::ptx::prefetch({self.address(access)});")

    def _guards(self, access: Access) -> tuple[Guards, bool]:
        each = [member.guards for member in access.members.values()]
        return self.writer.guards(g for some in each for g in some), len(set(each)) == 1

    def _base(self, access: Access) -> str:
        pointer = self.pointers[access.buffer]
        if access.start.is_constant:
            return pointer
        return self.writer.let("auto", f"{pointer} + {self.writer.varying(access.start)}", "p")

    def address(self, access: Access) -> str:
        return offset_from(self._base(access), access.start.offset)

    def _element(self, access: Access, k: int) -> str:
        return f"{self._base(access)}[{access.start.offset + k}]"
