"""The names and types of the pointers that a plan's code takes."""

from jaxfuse.ir.dtypes import C_TYPES, I32, I64
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.values import Buffer

INDEX_TYPES = {32: I32, 64: I64}
SCRATCH, SHARED, GRID = "scratch", "shared", "grid"


def pointers_of(plan: Plan) -> dict[Buffer, str]:
    pointers = {buffer: f"x{n}" for n, buffer in enumerate(plan.inputs)}
    return pointers | {buffer: f"y{n}" for n, buffer in enumerate(plan.outputs)}


def pointer_type(plan: Plan, buffer: Buffer) -> str:
    return f"{'' if buffer in plan.outputs else 'const '}{C_TYPES[buffer.dtype]}*"


def parameters_of(kernel: Kernel, plan: Plan) -> str:
    """`__restrict__` promises that no other pointer changes a buffer, and no other thread."""
    taken = [buffer for buffer in plan.inputs if buffer in kernel.in_place]
    aliased = {*taken, *(kernel.in_place[buffer] for buffer in taken)}
    aliased.update(load.buffer for load in plan.loads if load.after and plan.team)
    return ",".join(
        f"\n    {pointer_type(plan, buffer)}{'' if buffer in aliased else ' __restrict__'} {name}"
        for buffer, name in pointers_of(plan).items()
    )
