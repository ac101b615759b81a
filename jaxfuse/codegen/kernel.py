"""Puts the bodies of a kernel's plans into one CUDA function, with its includes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxfuse.codegen.body import write_body
from jaxfuse.codegen.headers import included
from jaxfuse.codegen.points import resizable, size_unit
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.plan import Buffer, Kernel, Plan
from jaxfuse.ir.printer import format_plan
from jaxfuse.launch.choose import choose_schedule
from jaxfuse.launch.schedule import Gpu, Schedule


@dataclass(frozen=True)
class _Part:
    """A plan within a shared launch. Those with the same `code` run the same device function."""

    code: tuple[str, str]  # parameters and body
    blocks: int
    size: int
    buffers: tuple[Buffer, ...]


def schedules_of(kernel: Kernel, gpu: Gpu) -> list[Schedule]:
    return [choose_schedule(plan, gpu, len(kernel.plans) > 1) for plan in kernel.plans]


def generate(kernel: Kernel, schedules: Sequence[Schedule]) -> DeviceCode:
    first, resident = schedules[0], min(schedule.resident_blocks for schedule in schedules)
    bounds = ", ".join(str(n) for n in (first.threads, resident) if n)
    cluster = f" __cluster_dims__({first.cluster}, 1, 1)" if first.cluster > 1 else ""
    head = f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}\n{kernel.name}'
    if len(kernel.plans) == 1:
        (plan,) = kernel.plans
        index_type = "int" if first.index_bits == 32 else "jf::i64"
        body = write_body(plan, first, _pointers(plan))
        text = f"{head}({_parameters(kernel, plan)}) {{\n  const {index_type} block = blockIdx.x;\n{body}\n}}"
    else:
        text = _shared_launch(kernel, schedules, head)
    source = f"{_preamble(kernel, first)}\n\n{text}\n"
    blocks = sum(schedule.blocks for schedule in schedules)
    return DeviceCode(
        kernel.name,
        source,
        included(source),
        (blocks, 1, 1),
        (first.threads, 1, 1),
        0,
        first.cluster,
    )


def _pointers(plan: Plan) -> dict[Buffer, str]:
    pointers = {buffer: f"x{n}" for n, buffer in enumerate(plan.inputs)}
    return pointers | {buffer: f"y{n}" for n, buffer in enumerate(plan.outputs)}


def _pointer_type(plan: Plan, buffer: Buffer) -> str:
    return f"{'' if buffer in plan.outputs else 'const '}{C_TYPES[buffer.dtype]}*"


def _parameters(kernel: Kernel, plan: Plan) -> str:
    aliased = {
        b
        for source in plan.inputs
        if source in kernel.in_place
        for b in (source, kernel.in_place[source])
    }
    return ",".join(
        f"\n    {_pointer_type(plan, buffer)}{'' if buffer in aliased else ' __restrict__'} {name}"
        for buffer, name in _pointers(plan).items()
    )


def _preamble(kernel: Kernel, schedule: Schedule) -> str:
    headers = {"memory.cuh", *(op.header for op in kernel.ops)}
    if any(plan.row for plan in kernel.plans):
        headers.add("reduce_cluster.cuh" if schedule.cluster > 1 else "reduce.cuh")
    includes = "\n".join(f'#include "{header}"' for header in sorted(headers))
    return "\n\n".join([includes, *dict.fromkeys(op.preamble for op in kernel.ops if op.preamble)])


def _parts(kernel: Kernel, schedules: Sequence[Schedule]) -> list[_Part]:
    bodies: dict[tuple[str, str], str] = {}
    parts = []
    for plan, schedule in zip(kernel.plans, schedules, strict=True):
        pointers, resized = _pointers(plan), resizable(plan, schedule)
        key = format_plan(plan), repr(schedule)
        if key not in bodies:
            bodies[key] = write_body(plan, schedule, pointers, resized)
        index_type = "int" if schedule.index_bits == 32 else "jf::i64"
        parameters = f"{index_type} block, int blocks, int size,{_parameters(kernel, plan)}"
        size = resized.extent // size_unit(resized) if resized else 0
        parts.append(_Part((parameters, bodies[key]), schedule.blocks, size, tuple(pointers)))
    return parts


def _shared_launch(kernel: Kernel, schedules: Sequence[Schedule], head: str) -> str:
    """Each plan gets a range of blocks. A table per function says whose a block is."""
    slot = {buffer: n for n, buffer in enumerate((*kernel.inputs, *kernel.outputs))}
    by_code: dict[tuple[str, str], list[tuple[Plan, _Part]]] = {}
    for plan, part in zip(kernel.plans, _parts(kernel, schedules), strict=True):
        by_code.setdefault(part.code, []).append((plan, part))
    definitions, dispatch, start = [f"struct Buffers {{ void* at[{len(slot)}]; }};"], [], 0
    for number, ((parameters, body), members) in enumerate(by_code.items()):
        name, (plan, part) = f"part{number}", members[0]
        definitions.append(f"JF_INLINE void {name}({parameters}) {{\n{body}\n}}")
        starts = list(accumulate((part.blocks for _, part in members), initial=start))
        start = starts[-1]
        if len(members) == 1:
            find, numbers = "", f"blockIdx.x - {starts[0]}, {part.blocks}, {part.size}"
            slots = [str(slot[buffer]) for buffer in part.buffers]
        else:
            definitions += [
                _table(f"unsigned {name}_start", starts),
                _table(f"int {name}_size", (part.size for _, part in members)),
                _table(
                    f"short {name}_slot", (slot[b] for _, part in members for b in part.buffers)
                ),
            ]
            find = f"    const int n = jf::range_of<{len(members)}>({name}_start, blockIdx.x);\n"
            numbers = f"blockIdx.x - {name}_start[n], {name}_start[n + 1] - {name}_start[n], {name}_size[n]"
            slots = [
                f"{name}_slot[{len(part.buffers)} * n + {k}]" for k in range(len(part.buffers))
            ]
        pointers = "".join(
            f",\n        static_cast<{_pointer_type(plan, buffer)}>(buffers.at[{at}])"
            for buffer, at in zip(part.buffers, slots, strict=True)
        )
        dispatch.append(
            f"  if (blockIdx.x < {start}) {{\n{find}    return {name}({numbers}{pointers});\n  }}"
        )
    entry = f"{head}(const __grid_constant__ Buffers buffers) {{\n" + "\n".join(dispatch) + "\n}"
    return "\n\n".join([*definitions, entry])


def _table(declaration: str, entries: Iterable[int]) -> str:
    return f"static __constant__ const {declaration}[] = {{{', '.join(map(str, entries))}}};"
