"""Schedules for reductions along memory: a thread, a warp, a block or a cluster for each row.

Where `block` is given the launch is shared, and a block must have exactly that many threads.
"""

import math
from dataclasses import replace

from jaxfuse.ir.gpu import LARGEST_BLOCK, SHORT_LANE_RUN, WARP, Gpu
from jaxfuse.ir.plan import Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import BLOCK, Run, Schedule, Spread, ceil_div, power_above, power_below
from jaxfuse.launch.sweeps import passes_over_memory

SMALL_BLOCK = 128  # threads, which short rows are put side by side to fill
ROW_THREADS = 512  # the most that hold a row: each can then have 128 registers
BUSY_THREADS = 512  # for each multiprocessor, which few rows are spread out to reach
PLENTY_OF_THREADS = 8192  # likewise, from which a thread may take several short rows

BATCH_POINTS = 32  # that a thread takes of a row at a time, with room for other blocks beside it
BATCH_LOADS = 3  # arrays that it can read so many points of
HELD_POINTS = 104  # that it can keep in 128 registers, if it reads only one array
HELD_GROUPS = 16  # however narrow they are
STREAMED_POINTS = 16  # of all arrays, that it takes at a time in the largest block
STREAMED_GROUPS = 4  # that it takes at a time in a smaller one
FEWEST_LOADED = 6  # elements that it should have in flight

SHORT_ROW = 4  # a length that one thread takes whole
SHARING_LANES = 8  # that one thread takes of more, where they share most of their work
SHORTEST_REALIGNED = 256  # groups in an odd row, from which its two ragged ends cost little
L1_SHARE = 110 << 10  # bytes, for each of two blocks
CHEAP_POINT = 15  # instructions, up to which a block hardly stops loading to compute


def schedule_rows(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    length, widest = extent_of(plan.row), traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    row = Spread(runs, traffic.dividing_width(plan, runs[-1]))
    if row.width < widest and len(runs) == 1:
        if length <= SHORT_ROW and not plan.split:  # whole rows side by side are aligned again
            record = max((traffic.record_bytes(plan, run[-1]) for run in lanes[-1:]), default=0)
            most = min(BATCH_POINTS / length, traffic.MERGED_SPAN / max(record, 1))
            together = min(widest // row.width, power_below(most))
            return Schedule(_beside(lanes, 1, block, width=together), Spread(runs, length))
        if length >= SHORTEST_REALIGNED * widest:
            row = Spread(runs, widest, realigned=bool(lanes))

    if lanes and not row.realigned and (together := _lanes_together(plan, lanes, runs, gpu)) > 1:
        threads = min(power_above(row.chunks / (plan.partials or 1)), block or BLOCK)
        beside = _beside(lanes, threads, block, width=together)
        return Schedule(beside, replace(row, threads=threads))
    if plan.split:
        return _in_parts(plan, lanes, row, block)
    if held := _held_by_a_block(plan, lanes, row, gpu, block):
        return held
    if block:
        unroll = min(_most_unroll(plan, row), STREAMED_GROUPS)
        return Schedule(Spread(lanes), replace(row, unroll=unroll, threads=block))
    return _long_rows(plan, Spread(lanes), row, gpu)


def _beside(
    lanes: tuple[Run, ...], row_threads: int, block: int | None, width: int = 1, unroll: int = 1
) -> Spread:
    """As many rows side by side as fill a block."""
    return Spread(lanes, width, unroll, max(1, (block or SMALL_BLOCK) // row_threads))


def _most_unroll(plan: Plan, row: Spread) -> int:
    batches = ceil_div(traffic.heavy_loads(plan), BATCH_LOADS)
    return min(max(1, BATCH_POINTS // row.width // batches), HELD_GROUPS)


def _lanes_together(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu) -> int:
    """A thread takes several lanes if they lie inside the row in memory, or share most work."""
    inner, leader = lanes[-1], traffic.heavy(plan)[0]
    along_row = [value for value in plan.values if not value.axes.isdisjoint(plan.row)]
    shared = sum(value.cost for value in along_row if value.axes.isdisjoint(inner))
    share_work = traffic.is_over_pairs(plan) and 2 * shared > sum(v.cost for v in along_row)
    if extent_of(inner) <= SHORT_LANE_RUN:
        inside = traffic.stride(leader, inner[-1]) < traffic.stride(leader, row[-1][-1])
        return extent_of(inner) if inside or share_work else 1
    spare = power_below(extent_of(plan.lanes) * (plan.partials or 1) / (4 * gpu.multiprocessors))
    return math.gcd(extent_of(inner), min(SHARING_LANES, spare)) if share_work else 1


def _in_parts(plan: Plan, lanes: tuple[Run, ...], row: Spread, block: int | None) -> Schedule:
    """Each part needs a block, which must not have more threads than work."""
    threads = min(power_above(row.chunks / plan.partials), block or ROW_THREADS)
    needed = ceil_div(row.chunks, plan.partials * threads)
    unroll = min(needed, _most_unroll(plan, row), STREAMED_GROUPS)
    return Schedule(_beside(lanes, threads, block), replace(row, unroll=unroll, threads=threads))


def _held_by_a_block(
    plan: Plan, lanes: tuple[Run, ...], row: Spread, gpu: Gpu, block: int | None
) -> Schedule | None:
    rows = extent_of(plan.lanes)
    wanted = max(gpu.multiprocessors * BUSY_THREADS // rows, _threads_to_merge_stores(plan, row))
    threads = _row_threads(row, _most_unroll(plan, row), wanted, block)
    if threads is None:
        return None
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    plenty = rows * threads >= gpu.multiprocessors * PLENTY_OF_THREADS and not row.realigned
    loaded = row.points * traffic.heavy_loads(plan)
    unroll = power_below(FEWEST_LOADED / loaded) if plenty else 1
    return Schedule(_beside(lanes, threads, block, unroll=unroll), row)


def _threads_to_merge_stores(plan: Plan, row: Spread) -> int:
    """Enough that a warp's stores lie close together, or else that each fills two sectors."""
    size = traffic.record_bytes(plan, row.runs[-1][-1])
    if not size:
        return 1
    close, filling = (
        row.extent * size / traffic.MERGED_SPAN,
        2 * traffic.SECTOR / (row.width * size),
    )
    return power_above(min(close, filling))


def _row_threads(row: Spread, most_unroll: int, wanted: int, block: int | None) -> int | None:
    """The threads that hold a row with the least waste. Few rows want about `wanted` each."""
    groups, most = row.chunks, block or ROW_THREADS
    choices = [1 << n for n in range(most.bit_length())]
    choices += [] if block else range(3 * WARP, most, WARP)
    # A row's threads should move whole sectors together, and few rows should fill the GPU.
    together = min(power_below(max(groups / 3, row.width / 2)), max(WARP // row.width, 4))
    fewest = min(max(wanted, together), power_below(groups), most)
    fitting = [n for n in choices if n >= fewest and ceil_div(groups, n) <= most_unroll]

    def work(threads: int) -> float:
        """In points. Each round of shuffles costs a thread about half of one, and a barrier two."""
        exchange = math.log2(threads) / 2 + 2 * (threads > WARP)
        return threads * (ceil_div(groups, threads) * row.width + exchange)

    return min(fitting, key=work, default=None)


def _long_rows(plan: Plan, lanes: Spread, row: Spread, gpu: Gpu) -> Schedule:
    """Rows that are read more than once stay in the registers of a cluster, if they fit."""
    unroll = max(1, STREAMED_POINTS // row.width // traffic.heavy_loads(plan))
    streamed = replace(row, unroll=unroll, threads=LARGEST_BLOCK)
    if lanes.extent * 2 <= gpu.multiprocessors:  # too few to fill the GPU with a block each
        filled = ceil_div(row.chunks, LARGEST_BLOCK)
        cluster = min(gpu.largest_cluster, filled, gpu.multiprocessors // lanes.extent)
        unroll = min(2 * unroll, ceil_div(filled, cluster))
        return Schedule(lanes, replace(streamed, unroll=unroll), cluster=cluster)
    if _streams_well(plan, row):
        return Schedule(lanes, streamed)
    # Where a row cannot be held: the fewer rows at once, the more hits in the L2 cache.
    swept_again = Schedule(lanes, streamed, cluster=gpu.largest_cluster)
    return _held_by_a_cluster(plan, lanes, row, gpu) or swept_again


def _streams_well(plan: Plan, row: Spread) -> bool:
    """Whether a row is read only once, or so often that it had better stay in the L1 cache."""
    row_bytes = row.extent * sum(access.buffer.dtype.itemsize for access in traffic.heavy(plan))
    only_reads = not any(store.axes & row.axes for store in plan.stores)
    passes = passes_over_memory(plan)
    return passes == 1 or (passes > 2 and only_reads and row_bytes <= L1_SHARE)


def _held_by_a_cluster(plan: Plan, lanes: Spread, row: Spread, gpu: Gpu) -> Schedule | None:
    held = min(HELD_POINTS // traffic.heavy_loads(plan) // row.width, HELD_GROUPS)
    largest = gpu.largest_cluster
    for threads, most_blocks in ((ROW_THREADS, 1), (BLOCK, largest), (ROW_THREADS, largest)):
        if held and (cluster := ceil_div(row.chunks, threads * held)) <= most_blocks:
            # A block that is alone on its multiprocessor computes while nothing loads.
            alone = threads == ROW_THREADS and plan.instructions > CHEAP_POINT
            return Schedule(
                lanes,
                replace(row, unroll=ceil_div(row.chunks, threads * cluster), threads=threads),
                cluster=cluster,
                prefetch_blocks=gpu.multiprocessors // cluster if alone else 0,
                resident_blocks=ROW_THREADS // threads,
            )
    return None
