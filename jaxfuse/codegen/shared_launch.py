"""Writes a kernel of several plans. Each gets a range of blocks, and equal code is written once."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxfuse.codegen.function import write_function
from jaxfuse.codegen.lowering.points import resizable, size_unit
from jaxfuse.codegen.signature import INDEX_TYPES, parameters_of, pointer_type, pointers_of
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.keys import plan_key
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.launch.schedule import Schedule


@dataclass(frozen=True)
class _Part:
    """What sets a plan apart from the others that run the same device function."""

    plan: Plan
    blocks: int
    size: int
    slots: tuple[int, ...]  # of its pointers, among all of the kernel's


def write_shared_launch(kernel: Kernel, schedules: Sequence[Schedule], head: str) -> str:
    pointers = len(kernel.inputs) + len(kernel.outputs)
    definitions, dispatch, start = [f"struct Buffers {{ void* at[{pointers}]; }};"], [], 0
    for number, (function, parts) in enumerate(_parts_by_function(kernel, schedules).items()):
        name = f"part{number}"
        starts = list(accumulate((part.blocks for part in parts), initial=start))
        definitions += [f"JF_INLINE void {name}{function}", *_tables(name, parts, starts)]
        dispatch.append(_dispatch(name, parts, starts))
        start = starts[-1]
    entry = f"{head}(const __grid_constant__ Buffers buffers) {{\n" + "\n".join(dispatch) + "\n}"
    return "\n\n".join([*definitions, entry])


def _parts_by_function(kernel: Kernel, schedules: Sequence[Schedule]) -> dict[str, list[_Part]]:
    """The key is a function's parameters and body."""
    slot = {buffer: n for n, buffer in enumerate((*kernel.inputs, *kernel.outputs))}
    bodies: dict[Hashable, str] = {}  # the leaves of a tree are often alike
    parts: dict[str, list[_Part]] = {}
    for plan, schedule in zip(kernel.plans, schedules, strict=True):
        pointers, resized = pointers_of(plan), resizable(plan, schedule)
        key = plan_key(plan, schedule)
        if key not in bodies:
            bodies[key] = write_function(plan, schedule, resized).text
        numbers = f"{C_TYPES[INDEX_TYPES[schedule.index_bits]]} block, int blocks, int size"
        function = f"({numbers},{parameters_of(kernel, plan)}) {{\n{bodies[key]}\n}}"
        size = resized.extent // size_unit(resized) if resized else 0
        slots = tuple(slot[buffer] for buffer in pointers)
        parts.setdefault(function, []).append(_Part(plan, schedule.blocks, size, slots))
    return parts


def _tables(name: str, parts: Sequence[_Part], starts: Sequence[int]) -> list[str]:
    if len(parts) == 1:
        return []
    return [
        _table(f"unsigned {name}_start", starts),
        _table(f"int {name}_size", (part.size for part in parts)),
        _table(f"short {name}_slot", (slot for part in parts for slot in part.slots)),
    ]


def _table(declaration: str, entries: Iterable[int]) -> str:
    return f"static __constant__ const {declaration}[] = {{{', '.join(map(str, entries))}}};"


def _dispatch(name: str, parts: Sequence[_Part], starts: Sequence[int]) -> str:
    """The call that a function's blocks make. Of several parts, they look up which is theirs."""
    first, count = parts[0], len(parts[0].slots)
    if len(parts) == 1:
        find, numbers = "", f"blockIdx.x - {starts[0]}, {first.blocks}, {first.size}"
        slots = [str(slot) for slot in first.slots]
    else:
        find = f"    const int n = jf::range_of<{len(parts)}>({name}_start, blockIdx.x);\n"
        start, end = f"{name}_start[n]", f"{name}_start[n + 1]"
        numbers = f"blockIdx.x - {start}, {end} - {start}, {name}_size[n]"
        slots = [f"{name}_slot[{count} * n + {k}]" for k in range(count)]
    pointers = "".join(
        f",\n        static_cast<{pointer_type(first.plan, buffer)}>(buffers.at[{slot}])"
        for buffer, slot in zip(pointers_of(first.plan), slots, strict=True)
    )
    call = f"{name}({numbers}{pointers})"
    return f"  if (blockIdx.x < {starts[-1]}) {{\n{find}    return {call};\n  }}"
