"""Schedules for reductions down the columns, alone or beside reductions along the rows."""

from dataclasses import replace

from jaxfuse.ir.gpu import SHORT_LANE_RUN, SHORT_ROW_RUN, Gpu
from jaxfuse.ir.plan import Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.rows import BATCH_POINTS, ROW_THREADS
from jaxfuse.launch.schedule import BLOCK, Run, Schedule, Spread, ceil_div, power_above, power_below
from jaxfuse.launch.sweeps import passes_over_memory

FEWEST_NEIGHBOURS = 8  # threads side by side, whose wide accesses fill a cache line
WANTED_BLOCKS, SHORT_BLOCKS = 4, 24  # for each multiprocessor
ROWS_AT_A_TIME = 8  # of a thread
TURN_INSTRUCTIONS = 1024  # past which fewer rows at a time keep it as busy
HELD_WIDTH, MOST_HELD_ROWS = 4, 32  # of a thread that holds columns
# Threads of a block, points of a thread and the fewest threads side by side, the best first.
HELD_SHAPES = ((BLOCK, 32, 8), (BLOCK, 64, 8), (BLOCK, 64, 4), (ROW_THREADS, 64, 4))
LIGHT_POINTS, LIGHT_LOADS = 8, 3  # up to which a thread with column sums fits 64 registers
LIGHT_THREADS = 1024  # of 64 registers, on a multiprocessor
PREFETCHED_POINTS, PREFETCHED_LOADS = 16, 2  # up to which the next row fits beside this one


def lanes_are_innermost(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...]) -> bool:
    """Whether lanes are neighbours in memory, past any short run that a thread takes whole."""
    if not lanes:
        return False
    lane, along = lanes[-1], row[-1]
    if traffic.is_over_pairs(plan) and any(
        traffic.is_scattered(load, along[-1]) and not traffic.is_scattered(load, lane[-1])
        for load in plan.loads
    ):
        return True
    if _ends_in_short_run(row):
        along = row[-2]
    elif extent_of(lane) <= SHORT_LANE_RUN and extent_of(along) > SHORT_ROW_RUN:
        return False
    leader = traffic.heavy(plan)[0]
    return 0 < traffic.stride(leader, lane[-1]) < traffic.stride(leader, along[-1])


def _ends_in_short_run(row: tuple[Run, ...]) -> bool:
    return len(row) > 1 and extent_of(row[-1]) <= SHORT_ROW_RUN


def schedule_columns(
    plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    """Neighbouring threads take neighbouring lanes, and the rest of the block shares their rows."""
    parts = plan.partials or 1
    if _ends_in_short_run(row):
        lane_width, row_width = 1, extent_of(row[-1])
    else:
        # Few lanes go to as many blocks as they can.
        spare = extent_of(plan.lanes) * parts / (gpu.multiprocessors * FEWEST_NEIGHBOURS)
        lane_width, row_width = min(traffic.dividing_width(plan, lanes[-1]), power_above(spare)), 1
        if held := _held_columns(plan, Spread(lanes, min(lane_width, HELD_WIDTH)), row, block):
            return held
    lane_groups, row_groups = extent_of(plan.lanes) // lane_width, extent_of(plan.row) // row_width

    def are_too_many(threads: int) -> bool:
        half_idle = threads >= 2 * lane_groups
        blocks = lane_groups * parts / (threads * gpu.multiprocessors)
        # Parts come in whole waves. Otherwise only short blocks keep the last wave short.
        rows = row_groups * threads // BLOCK
        long_tail = not plan.partials and blocks < SHORT_BLOCKS and rows >= 2 * ROWS_AT_A_TIME
        return (
            half_idle
            or (blocks < WANTED_BLOCKS and threads > FEWEST_NEIGHBOURS)
            or (long_tail and threads > 2 * FEWEST_NEIGHBOURS)
        )

    lane_threads, row_threads = BLOCK, 1
    while lane_threads > 1 and row_threads < row_groups and are_too_many(lane_threads):
        lane_threads, row_threads = lane_threads // 2, row_threads * 2
    unroll = min(
        ceil_div(row_groups, row_threads * parts),
        BATCH_POINTS // (lane_width * row_width),
        ROWS_AT_A_TIME,
        power_below(TURN_INSTRUCTIONS / max(plan.instructions * lane_width * row_width, 1)),
    )
    return Schedule(
        Spread(lanes, lane_width, threads=lane_threads),
        Spread(row, row_width, unroll, row_threads),
        lanes_adjacent=True,
    )


def _held_columns(
    plan: Plan, lanes: Spread, row: tuple[Run, ...], block: int | None
) -> Schedule | None:
    """Columns that would be read again stay in registers, beside as many others as still fit."""
    if plan.split or traffic.is_over_pairs(plan) or passes_over_memory(plan) == 1:
        return None
    length, loads = extent_of(plan.row), traffic.heavy_loads(plan)
    most_beside = power_above(lanes.chunks)
    for threads, points, fewest_beside in HELD_SHAPES:
        rows = min(points // (lanes.width * loads), MOST_HELD_ROWS)
        if not rows or threads > (block or threads):
            continue
        row_threads = max(power_above(length / rows), threads // most_beside)
        if row_threads * min(fewest_beside, most_beside) <= threads:
            spread = Spread(row, 1, ceil_div(length, row_threads), row_threads)
            beside = replace(lanes, threads=threads // row_threads)
            return Schedule(beside, spread, lanes_adjacent=True)
    return None


def schedule_column_sums(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], block: int | None
) -> Schedule:
    """Each block takes many rows in turn, and each thread keeps sums for few columns."""
    row, loads = Spread(runs, traffic.dividing_width(plan, runs[-1])), traffic.heavy_loads(plan)
    threads = min(power_above(row.chunks), block or ROW_THREADS)
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    block = block or max(threads, BLOCK)
    light = row.points <= LIGHT_POINTS and loads <= LIGHT_LOADS  # then all blocks run at once
    return Schedule(
        Spread(lanes, threads=block // threads),
        row,
        pipelined=row.points <= PREFETCHED_POINTS and loads <= PREFETCHED_LOADS,
        resident_blocks=LIGHT_THREADS // block if light else 0,
    )
