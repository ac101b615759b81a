"""Schedules for reductions down the columns, alone or beside reductions along the rows."""

from dataclasses import replace

from jaxfuse.ir.plan import Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.rows import BATCH_POINTS, ROW_THREADS, SHORT_LANE_RUN
from jaxfuse.launch.schedule import BLOCK, Gpu, Run, Schedule, Spread, ceil_div, power_above

SHORT_ROW_RUN = 16  # an innermost extent of the row that one thread takes whole
FEWEST_NEIGHBOURS = 8  # threads side by side, whose wide accesses fill a cache line
WANTED_BLOCKS = 4  # for each multiprocessor
ROWS_AT_A_TIME = 8  # of a thread
LIGHT_POINTS, LIGHT_LOADS = 8, 3  # up to which a thread with column sums fits 64 registers
LIGHT_THREADS = 1024  # of 64 registers, on a multiprocessor
PREFETCHED_POINTS, PREFETCHED_LOADS = 16, 2  # up to which the next row fits beside this one


def lanes_are_innermost(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...]) -> bool:
    """Whether lanes are neighbours in memory, past any short run that a thread takes whole."""
    if not lanes:
        return False
    lane, along = lanes[-1], row[-1]
    if _ends_in_short_run(row):
        along = row[-2]
    elif extent_of(lane) <= SHORT_LANE_RUN and extent_of(along) > SHORT_ROW_RUN:
        return False
    leader = traffic.heavy(plan)[0]
    return 0 < traffic.stride(leader, lane[-1]) < traffic.stride(leader, along[-1])


def _ends_in_short_run(row: tuple[Run, ...]) -> bool:
    return len(row) > 1 and extent_of(row[-1]) <= SHORT_ROW_RUN


def schedule_columns(
    plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu
) -> Schedule:
    """Neighbouring threads take neighbouring lanes, and the rest of the block shares their rows."""
    if _ends_in_short_run(row):
        lane_width, row_width = 1, extent_of(row[-1])
    else:
        lane_width, row_width = traffic.dividing_width(plan, lanes[-1]), 1
    lane_groups, row_groups = extent_of(plan.lanes) // lane_width, extent_of(plan.row) // row_width
    parts = plan.parts or 1

    def are_too_many(threads: int) -> bool:
        half_idle = threads >= 2 * lane_groups
        too_few_blocks = lane_groups * parts < threads * gpu.multiprocessors * WANTED_BLOCKS
        return half_idle or (too_few_blocks and threads > FEWEST_NEIGHBOURS)

    lane_threads, row_threads = BLOCK, 1
    while lane_threads > 1 and row_threads < row_groups and are_too_many(lane_threads):
        lane_threads, row_threads = lane_threads // 2, row_threads * 2
    unroll = min(
        ceil_div(row_groups, row_threads * parts),
        BATCH_POINTS // (lane_width * row_width),
        ROWS_AT_A_TIME,
    )
    return Schedule(
        Spread(lanes, lane_width, threads=lane_threads),
        Spread(row, row_width, unroll, row_threads),
        lanes_adjacent=True,
    )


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
        prefetch=row.points <= PREFETCHED_POINTS and loads <= PREFETCHED_LOADS,
        resident_blocks=LIGHT_THREADS // block if light else 0,
    )
