"""From a kernel and its schedules to one CUDA function, with its includes and its launch."""

from collections.abc import Sequence

from jaxfuse.codegen.function import write_function
from jaxfuse.codegen.headers import included
from jaxfuse.codegen.shared_launch import write_shared_launch
from jaxfuse.codegen.signature import INDEX_TYPES, SCRATCH, SHARED, parameters_of
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.gpu import WIDEST_ACCESS
from jaxfuse.ir.plan import Kernel
from jaxfuse.launch.legality import check_schedules
from jaxfuse.launch.schedule import Schedule
from jaxfuse.launch.scratch import block_scratch


def generate(kernel: Kernel, schedules: Sequence[Schedule]) -> DeviceCode:
    check_schedules(kernel, schedules)
    first, head = schedules[0], _head(kernel, schedules)
    if len(kernel.plans) == 1:
        function, shared_bytes = _single_plan(kernel, first, head)
    else:
        function, shared_bytes = write_shared_launch(kernel, schedules, head), 0
    source = f"{_preamble(kernel, schedules)}\n\n{function}\n"
    return DeviceCode(
        kernel.name,
        source,
        (*included(source), *dict.fromkeys(own for op in kernel.ops for own in op.headers)),
        grid=(sum(schedule.blocks for schedule in schedules), 1, 1),
        block=(first.threads, 1, 1),
        shared_bytes=shared_bytes,
        cluster=first.cluster,
        scratch_bytes=first.blocks * block_scratch(kernel.plans[0], first),
        has_user_code=any(op.preamble for op in kernel.ops),
    )


def _head(kernel: Kernel, schedules: Sequence[Schedule]) -> str:
    first, resident = schedules[0], min(schedule.resident_blocks for schedule in schedules)
    bounds = f"{first.threads}, {resident}" if resident else first.threads
    cluster = f" __cluster_dims__({first.cluster}, 1, 1)" if first.cluster > 1 else ""
    return f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}\n{kernel.name}'


def _single_plan(kernel: Kernel, schedule: Schedule, head: str) -> tuple[str, int]:
    """Its text, and its bytes of shared memory."""
    (plan,) = kernel.plans
    index_type = C_TYPES[INDEX_TYPES[schedule.index_bits]]
    block = f"  [[maybe_unused]] const {index_type} block = blockIdx.x;"
    scratch = f",\n    char* __restrict__ {SCRATCH}" if schedule.scratch else ""
    parameters = parameters_of(kernel, plan) + scratch
    body, shared_bytes = write_function(plan, schedule, in_place=kernel.in_place)
    if shared_bytes:
        block += f"\n  extern __shared__ __align__({WIDEST_ACCESS}) char {SHARED}[];"
    return f"{head}({parameters}) {{\n{block}\n{body}\n}}", shared_bytes


def _preamble(kernel: Kernel, schedules: Sequence[Schedule]) -> str:
    headers = {"memory.cuh", *(op.header for op in kernel.ops)}
    if any(plan.row for plan in kernel.plans):
        headers.add("reduce_cluster.cuh" if schedules[0].cluster > 1 else "reduce.cuh")
    if any(schedule.staged for schedule in schedules):
        headers.add("records.cuh")
    if schedules[0].scratch:
        headers.add("scratch.cuh")
    includes = "\n".join(f'#include "{header}"' for header in sorted(headers))
    return "\n\n".join([includes, *dict.fromkeys(op.preamble for op in kernel.ops if op.preamble)])
