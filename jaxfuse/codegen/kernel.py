"""From a kernel and its schedules to one CUDA function, with its includes and its launch."""

from collections.abc import Sequence

from jaxfuse.codegen.function import Function, write_function
from jaxfuse.codegen.headers import included
from jaxfuse.codegen.shared_launch import write_shared_launch
from jaxfuse.codegen.signature import GRID, INDEX_TYPES, SCRATCH, SHARED, parameters_of
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.gpu import WIDEST_ACCESS
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Kernel
from jaxfuse.launch.legality import check_schedules
from jaxfuse.launch.schedule import Schedule
from jaxfuse.launch.scratch import barrier_bytes


def generate(kernel: Kernel, schedules: Sequence[Schedule]) -> DeviceCode:
    check_schedules(kernel, schedules)
    first, head = schedules[0], _head(kernel, schedules)
    if len(kernel.plans) == 1:
        function = _single_plan(kernel, first, head)
    else:
        function = Function(write_shared_launch(kernel, schedules, head))
    source = f"{_preamble(kernel, schedules)}\n\n{function.text}\n"
    return DeviceCode(
        kernel.name,
        source,
        (*included(source), *dict.fromkeys(own for op in kernel.ops for own in op.headers)),
        grid=(sum(schedule.blocks for schedule in schedules), 1, 1),
        block=(first.threads, 1, 1),
        shared_bytes=function.shared_bytes,
        cluster=first.cluster,
        scratch_bytes=function.scratch_bytes,
        team_blocks=first.row.blocks if kernel.plans[0].scope is Scope.GRID else 1,
        barrier_bytes=barrier_bytes(kernel.plans[0], first),
        has_user_code=any(op.preamble for op in kernel.ops),
    )


def _head(kernel: Kernel, schedules: Sequence[Schedule]) -> str:
    first, resident = schedules[0], min(schedule.resident_blocks for schedule in schedules)
    bounds = f"{first.threads}, {resident}" if resident else first.threads
    cluster = f" __cluster_dims__({first.cluster}, 1, 1)" if first.cluster > 1 else ""
    return f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}\n{kernel.name}'


def _single_plan(kernel: Kernel, schedule: Schedule, head: str) -> Function:
    (plan,) = kernel.plans
    index_type = C_TYPES[INDEX_TYPES[schedule.index_bits]]
    # Not in a shared launch, where the wait would keep loads off the read-only path.
    lines = ["jf::ptx::wait_for_predecessors();"] * schedule.starts_early
    block = f"{schedule.blocks - 1} - blockIdx.x" if schedule.backward else "blockIdx.x"
    lines.append(f"[[maybe_unused]] const {index_type} block = {block};")
    body = write_function(plan, schedule, in_place=kernel.in_place)
    parameters = parameters_of(kernel, plan)
    if body.shared_bytes:
        lines.append(f"extern __shared__ __align__({WIDEST_ACCESS}) char {SHARED}[];")
    if plan.scope is Scope.GRID:  # other blocks write to its scratch
        lines.append(f"jf::GridBarrier<{schedule.row.blocks}> {GRID}({SCRATCH});")
        parameters += f",\n    char* {SCRATCH}"
    elif schedule.scratch:
        parameters += f",\n    char* __restrict__ {SCRATCH}"
    prologue = "".join(f"  {line}\n" for line in lines)
    return body._replace(text=f"{head}({parameters}) {{\n{prologue}{body.text}\n}}")


def _preamble(kernel: Kernel, schedules: Sequence[Schedule]) -> str:
    headers = {"memory.cuh", *(op.header for op in kernel.ops)}
    if any(plan.row for plan in kernel.plans):
        headers.add("reduce_cluster.cuh" if schedules[0].cluster > 1 else "reduce.cuh")
    if any(schedule.staged for schedule in schedules):
        headers.add("records.cuh")
    if kernel.plans[0].scope is Scope.GRID:
        headers.add("grid.cuh")
    if schedules[0].scratch:
        headers.add("scratch.cuh")
    includes = "\n".join(f'#include "{header}"' for header in sorted(headers))
    return "\n\n".join([includes, *dict.fromkeys(op.preamble for op in kernel.ops if op.preamble)])
