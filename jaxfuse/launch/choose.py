"""Chooses a plan's schedule by its kind. The numbers behind each choice come from the `Gpu`."""

from dataclasses import replace

from jaxfuse.ir.gpu import LARGEST_GRID, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.launch import traffic
from jaxfuse.launch.columns import lanes_are_innermost, schedule_column_sums, schedule_columns
from jaxfuse.launch.elementwise import schedule_elementwise
from jaxfuse.launch.loops import schedule_loop
from jaxfuse.launch.rows import schedule_rows
from jaxfuse.launch.schedule import Schedule, power_above


def choose_schedule(plan: Plan, gpu: Gpu, shares_launch: bool = False) -> Schedule:
    lanes, row = traffic.runs_of(plan, plan.lanes), traffic.runs_of(plan, plan.row)
    block = gpu.tuning.block if shares_launch else None
    if plan.loops:
        schedule = schedule_loop(plan, lanes, row, gpu)
    elif not row:
        schedule = schedule_elementwise(plan, lanes, gpu, shares_launch)
    elif plan.splits_lanes:
        schedule = schedule_column_sums(plan, lanes, row, gpu, block)
    elif lanes_are_innermost(plan, lanes, row, gpu):
        schedule = schedule_columns(plan, lanes, row, gpu, block)
    else:
        schedule = schedule_rows(plan, lanes, row, gpu, block)
    schedule = completed(plan, schedule)
    return schedule if schedule.blocks <= LARGEST_GRID else completed(plan, _fewer_blocks(schedule))


def completed(plan: Plan, schedule: Schedule) -> Schedule:
    """Fill in what follows from the rest: the numbers of blocks, and the width of indices."""
    lanes, row = schedule.lanes, schedule.row
    lane_blocks, row_blocks = lanes.chunks, schedule.cluster if plan.row else row.chunks
    if plan.splits_lanes:
        lane_blocks = plan.partials
    elif plan.split:
        row_blocks = plan.partials
    schedule = replace(
        schedule, lanes=replace(lanes, blocks=lane_blocks), row=replace(row, blocks=row_blocks)
    )
    bits = max(schedule.index_bits, traffic.index_bits(plan, schedule))
    return replace(schedule, index_bits=bits)


def _fewer_blocks(schedule: Schedule) -> Schedule:
    """With more blocks than a grid holds, each thread takes several lanes."""
    lanes, row = schedule.lanes, schedule.row
    factor = power_above((lanes.blocks + 1) * row.blocks / LARGEST_GRID)
    return replace(
        schedule,
        lanes=replace(lanes, unroll=lanes.unroll * factor),
        row=replace(row, realigned=False),
    )
