"""Schedules for reductions: a thread, a warp, a block or a cluster of blocks for each row."""

import math
from dataclasses import replace

from jaxfuse.ir.plan import Load, Plan, Reduce, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

HELD_POINTS = 32  # of a row, that a thread keeps in registers
ROW_THREADS = 512
LARGEST_CLUSTER = 8
SHORTEST_REALIGNED = 16  # vectors in an odd row, from which its two ragged ends cost little


def schedule_rows(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    """For rows that are contiguous in memory. `block` is given where the launch is shared."""
    accesses = traffic.heavy(plan)
    folds_lanes = bool(plan.folded) and plan.folded != plan.row
    length, rows = extent_of(plan.row), extent_of(plan.lanes)
    width = traffic.vector_width(accesses, runs[-1][-1])
    row = Spread(runs, math.gcd(width, extent_of(runs[-1])))
    if row.width < width and len(runs) == 1 and not folds_lanes:
        if length <= 8:  # whole rows side by side are aligned again
            together = min(width // row.width, power_below(HELD_POINTS / length))
            return Schedule(Spread(lanes, together, threads=block or 128), Spread(runs, length))
        if length >= SHORTEST_REALIGNED * width:
            row = Spread(runs, width, realigned=bool(lanes))

    loads = sum(isinstance(access, Load) for access in accesses)
    held = HELD_POINTS if loads <= 1 else 24 if loads <= 3 else 8
    most_unroll = max(1, min(held // row.width, 8))
    groups = replace(row, unroll=1, threads=1).chunks
    most_threads = block or ROW_THREADS
    threads = min(power_above(groups / most_unroll), most_threads)
    while threads < min(groups, most_threads) and rows * threads < gpu.multiprocessors * 512:
        threads *= 2
    unroll, cluster = ceil_div(groups, threads), 1
    if unroll > most_unroll and not folds_lanes:
        gains = _sweeps(plan) > 1 or rows < 2 * gpu.multiprocessors
        if gains and plan.reductions and block is None and gpu.arch >= 90:
            cluster = min(ceil_div(unroll, most_unroll), LARGEST_CLUSTER)
        unroll = min(ceil_div(unroll, cluster), most_unroll)
    row = replace(row, unroll=unroll, threads=threads)

    lane_threads = max(1, (block or (256 if folds_lanes else 128)) // threads)
    plenty = rows * threads >= gpu.multiprocessors * 8192
    lane_unroll = 2 if unroll * loads == 1 and plenty and not row.realigned else 1
    return Schedule(
        Spread(lanes, unroll=lane_unroll, threads=lane_threads),
        row,
        cluster=cluster,
        prefetch=folds_lanes and row.points * loads <= 72,
        resident_blocks=2 if threads == ROW_THREADS and loads <= 1 else 0,
    )


def schedule_columns(
    plan: Plan, runs: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu, block: int
) -> Schedule:
    """For reductions down the columns: neighbouring threads take neighbouring lanes."""
    length, parts = extent_of(plan.row), plan.parts or 1
    width = math.gcd(traffic.vector_width(traffic.heavy(plan), runs[-1][-1]), extent_of(runs[-1]))
    groups = extent_of(plan.lanes) // width
    lane_threads = block
    while lane_threads > 1 and block // lane_threads < length:
        too_few_blocks = groups * parts < lane_threads * gpu.multiprocessors * 4
        if not (lane_threads >= 2 * groups or (too_few_blocks and lane_threads > 8)):
            break
        lane_threads //= 2
    row_threads = block // lane_threads
    unroll = min(ceil_div(length, row_threads * parts), HELD_POINTS // width, 8)
    return Schedule(
        Spread(runs, width, threads=lane_threads),
        Spread(row, unroll=unroll, threads=row_threads),
        lanes_adjacent=True,
    )


def phases(plan: Plan) -> dict[Reduce, int]:
    """For each reduction, how many others must finish before it, one after another."""
    depth = {}
    for value in plan.values:
        below = (depth[operand] + isinstance(operand, Reduce) for operand in value.operands)
        depth[value] = max(below, default=0)
    return {reduction: depth[reduction] for reduction in plan.reductions}


def _sweeps(plan: Plan) -> int:
    writes_rows = any(store.axes.intersection(plan.row) for store in plan.stores)
    return len(set(phases(plan).values())) + writes_rows
