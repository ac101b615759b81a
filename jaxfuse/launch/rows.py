"""Schedules for reductions: a thread, a warp, a block or a cluster of blocks for each row."""

import math
from dataclasses import replace

from jaxfuse.ir.plan import Load, Plan, Reduce, Value, extent_of, postorder
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

BATCH_POINTS = 32  # that a thread takes of a row at a time, with room for other blocks beside it
HELD_POINTS = 104  # that it can keep in 128 registers, if it reads only one array
LARGEST_CLUSTER = 8
SHORTEST_REALIGNED = 16  # groups in an odd row, from which its two ragged ends cost little


def schedule_rows(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    """For rows that are contiguous in memory. `block` is given where the launch is shared."""
    accesses, length = traffic.heavy(plan), extent_of(plan.row)
    loads = max(1, sum(isinstance(access, Load) for access in accesses))
    width = traffic.vector_width(accesses, runs[-1][-1])
    row = Spread(runs, math.gcd(width, extent_of(runs[-1])))
    if plan.folded and plan.folded != plan.row:
        return _with_column_sums(lanes, row, loads, block)
    if row.width < width and len(runs) == 1:
        if length <= 8:  # whole rows side by side are aligned again
            together = min(width // row.width, power_below(BATCH_POINTS / length))
            return Schedule(Spread(lanes, together, threads=block or 128), Spread(runs, length))
        if length >= SHORTEST_REALIGNED * width:
            row = Spread(runs, width, realigned=bool(lanes))

    groups, rows = row.chunks, extent_of(plan.lanes)
    batch = min(max(1, BATCH_POINTS // row.width // math.ceil(loads / 3)), 8)
    usual = min(batch, 3 if row.width * loads >= 8 else 4)
    most_threads = block or 512
    threads = min(power_above(groups / usual), most_threads)
    while threads < min(groups, most_threads) and rows * threads < gpu.multiprocessors * 512:
        threads *= 2
    row = replace(row, unroll=ceil_div(groups, threads), threads=threads)
    if row.unroll > batch:
        streamed = Schedule(Spread(lanes), replace(row, unroll=min(batch, 4)))
        return streamed if block or plan.folded else _long_rows(plan, streamed, groups, loads, gpu)
    plenty = rows * threads >= gpu.multiprocessors * 8192
    lane_unroll = 2 if row.unroll * loads == 1 and plenty and not row.realigned else 1
    return Schedule(Spread(lanes, 1, lane_unroll, max(1, (block or 128) // threads)), row)


def _long_rows(plan: Plan, streamed: Schedule, groups: int, loads: int, gpu: Gpu) -> Schedule:
    """Rows that are read more than once stay in the registers of a cluster, if they fit."""
    largest = LARGEST_CLUSTER if gpu.arch >= 90 else 1
    rows, row = extent_of(plan.lanes), streamed.row
    if rows * 2 <= gpu.multiprocessors:  # too few to fill the GPU with a block each
        cluster = min(largest, ceil_div(groups, row.threads), ceil_div(gpu.multiprocessors, rows))
        unroll = min(row.unroll, ceil_div(groups, row.threads * cluster))
        return replace(streamed, row=replace(row, unroll=unroll), cluster=cluster)
    held = min(HELD_POINTS // loads // row.width, 16)
    cluster = ceil_div(groups, 256 * max(held, 1))
    if _passes_over_memory(plan) == 1 or not held or cluster > largest:
        return streamed
    row = replace(row, unroll=ceil_div(groups, 256 * cluster), threads=256)
    return replace(streamed, row=row, cluster=cluster, resident_blocks=2)


def _with_column_sums(
    lanes: tuple[Run, ...], row: Spread, loads: int, block: int | None
) -> Schedule:
    """Each block takes many rows in turn, and each thread keeps sums for few columns."""
    threads = min(power_above(row.chunks), block or 512)
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    block = block or max(threads, 256)
    light = row.points <= 8 and loads <= 3  # in 64 registers, so that all the blocks run at once
    return Schedule(
        Spread(lanes, threads=block // threads),
        row,
        prefetch=loads <= 2 and row.points <= 16,
        resident_blocks=1024 // block if light else 0,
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
    unroll = min(ceil_div(length, row_threads * parts), BATCH_POINTS // width, 8)
    return Schedule(
        Spread(runs, width, threads=lane_threads),
        Spread(row, unroll=unroll, threads=row_threads),
        lanes_adjacent=True,
    )


def phases(plan: Plan) -> dict[Reduce, int]:
    """For each reduction, how many others must finish before it, one after another."""
    depth: dict[Value, int] = {}
    for value in plan.values:
        below = (depth[operand] + isinstance(operand, Reduce) for operand in value.operands)
        depth[value] = max(below, default=0)
    return {reduction: depth[reduction] for reduction in plan.reductions}


def _passes_over_memory(plan: Plan) -> int:
    """How many sweeps along the row would load from it, if none kept anything for the next."""
    row = frozenset(plan.row)
    sweeps: dict[int | None, list[Value]] = {None: [s.value for s in plan.stores if s.axes & row]}
    for reduction, phase in phases(plan).items():
        sweeps.setdefault(phase, []).append(reduction.operand)
    return sum(
        any(
            isinstance(v, Load) and v.axes & row
            for v in postorder(roots, lambda v: bool(v.axes & row))
        )
        for roots in sweeps.values()
    )
