"""What follows from a schedule's spreads: the blocks of its grid, and the width of its indices."""

from dataclasses import replace

from jaxfuse.ir.gpu import LARGEST_GRID
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_above
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Schedule


def completed(plan: Plan, schedule: Schedule) -> Schedule:
    """Fill in what follows from the rest: the numbers of blocks, and the width of indices."""
    lanes, row = schedule.lanes, schedule.row
    lane_blocks, row_blocks = lanes.chunks, schedule.cluster if plan.row else row.chunks
    if plan.team:
        row_blocks = plan.team.blocks
    elif plan.splits_lanes:
        lane_blocks = plan.partials
    elif plan.split:
        row_blocks = plan.partials
    schedule = replace(
        schedule, lanes=replace(lanes, blocks=lane_blocks), row=replace(row, blocks=row_blocks)
    )
    bits = max(schedule.index_bits, traffic.index_bits(plan, schedule))
    return replace(schedule, index_bits=bits)


def within_grid(plan: Plan, schedule: Schedule) -> Schedule:
    """Completed. With more blocks than a grid holds, each thread takes several lanes."""
    schedule = completed(plan, schedule)
    if schedule.blocks <= LARGEST_GRID:
        return schedule
    lanes, row = schedule.lanes, schedule.row
    factor = power_above((lanes.blocks + 1) * row.blocks / LARGEST_GRID)
    lanes, row = replace(lanes, unroll=lanes.unroll * factor), replace(row, realigned=False)
    return completed(plan, replace(schedule, lanes=lanes, row=row))
