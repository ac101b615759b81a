"""Reads the first instructions of a kernel in its cubin, to see whether it may start early.

A kernel that is launched while the one before it is ending must touch no memory until it has waited
for that. Its source and its PTX cannot tell: now and then ptxas moves a read-only load up past the
wait.
"""

import struct
from collections.abc import Iterator

_KNOWN_GENERATIONS = (9, 10, 12)  # whose encodings were compared with nvdisasm's listing
_INSTRUCTION_BYTES = 16
_OPCODE_MASK = 0x1FF
_WAIT = 0x02E  # ACQBULK, which griddepcontrol.wait becomes
_FIRST_WITH_EFFECTS = 0x140  # Arithmetic comes before it. Branches and accesses come after.
_HARMLESS = (0x182, 0x1AC, 0x1C3)  # LDC and LDCU read parameters, and S2UR the block's index


def first_waits(cubin: bytes, name: str, arch: int) -> bool:
    if arch // 10 not in _KNOWN_GENERATIONS:
        return False
    for opcode in _opcodes(_section(cubin, f".text.{name}")):
        if opcode == _WAIT:
            return True
        if opcode >= _FIRST_WITH_EFFECTS and opcode not in _HARMLESS:
            break
    return False


def _opcodes(code: bytes) -> Iterator[int]:
    for start in range(0, len(code), _INSTRUCTION_BYTES):
        yield int.from_bytes(code[start : start + 2], "little") & _OPCODE_MASK


def _section(elf: bytes, name: str) -> bytes:
    """Its content, or nothing if the 64-bit ELF file has no such section."""
    table, stride, count, names_at = struct.unpack_from("<Q10x3H", elf, 0x28)
    headers = [struct.unpack_from("<I20x2Q", elf, table + n * stride) for n in range(count)]
    _, names, _ = headers[names_at]
    for label, start, size in headers:
        if elf.startswith(name.encode() + b"\0", names + label):
            return elf[start : start + size]
    return b""
