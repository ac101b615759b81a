"""Schedules for reductions along memory: a thread, a warp, a block or a cluster for each row.

A row is held if its threads keep all of it in registers, and streamed if each sweep loads it again.
Where `block` is given the launch is shared, and a block must have exactly that many threads.
"""

import math
from dataclasses import replace

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.gpu import LARGEST_BLOCK, VECTOR_WORDS, WARP, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.ir.sweeps import passes_over_memory
from jaxfuse.ir.values import Load, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread


def schedule_rows(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    length, widest = extent_of(plan.row), traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    row, tuning = Spread(runs, traffic.dividing_width(plan, runs[-1])), gpu.tuning
    if _is_a_short_gather(plan, gpu):
        return Schedule(Spread(lanes, threads=tuning.block), replace(row, unroll=row.chunks))
    together = _lanes_together(plan, lanes, runs, gpu) if lanes else 1
    if row.width < widest and len(runs) == 1:
        if length <= tuning.short_run and not plan.split:  # whole rows side by side align again
            record = max((traffic.record_bytes(plan, run[-1]) for run in lanes[-1:]), default=0)
            most = min(tuning.batch.points / length, traffic.MERGED_SPAN / max(record, 1))
            rows = min(widest // row.width, power_below(most))
            return _side_by_side(Spread(lanes, rows), Spread(runs, length), gpu, block)
        # Among so many groups, two ragged ones cost little.
        starts = _row_starts(plan)
        can_align = len(starts) < 2 or not traffic.is_over_pairs(plan)
        if length >= tuning.block * widest and together == 1 and can_align:
            row = Spread(runs, widest, realigned=bool(starts))
    elif row.width == 1 and widest > VECTOR_WORDS and plan.split and not lanes:
        row = Spread(runs, VECTOR_WORDS)  # narrow elements in odd rows: a flat walk

    if together > 1:
        groups = row.chunks / (plan.partials or 1)
        threads = min(power_above(groups), tuning.block)
        # Narrow groups of a streamed row go several at a time, to keep as many bytes in flight.
        wanted = 1 if traffic.is_over_pairs(plan) else widest // row.width
        row = replace(row, unroll=min(wanted, power_below(groups / threads)), threads=threads)
        return _side_by_side(Spread(lanes, together), row, gpu, block)
    if plan.split:
        return _split_rows(plan, Spread(lanes), row, gpu, block)
    if held := _held_by_a_block(plan, Spread(lanes), row, gpu, block):
        return held
    if block:
        streamed = replace(row, unroll=_streamed_groups(plan, row, gpu), threads=block)
        return Schedule(Spread(lanes), streamed)
    return _long_rows(plan, Spread(lanes), row, gpu)


def _row_starts(plan: Plan) -> set[frozenset[Axis]]:
    """The lanes that say where each access's row starts. No one shift aligns two rows of a pair."""
    along_row = (x.axes for x in plan.accesses if not x.axes.isdisjoint(plan.row))
    return {axes.intersection(plan.lanes) for axes in along_row} - {frozenset()}


def _is_a_short_gather(plan: Plan, gpu: Gpu) -> bool:
    """Its terms lie anywhere, so threads that share a row would gain nothing for their shuffles."""
    is_short = extent_of(plan.row) <= gpu.tuning.batch.points and not plan.split
    fills_gpu = extent_of(plan.lanes) >= gpu.wave_threads
    writes_rows = any(not store.axes.isdisjoint(plan.row) for store in plan.stores)
    gathers = any(_lies_anywhere(load, plan.row) for load in plan.loads)
    return is_short and fills_gpu and gathers and not writes_rows


def _lies_anywhere(load: Load, row: tuple[Axis, ...]) -> bool:
    """Each term has a computed position, or all share one but are not side by side there."""
    is_spaced = traffic.is_gathered(load, load.axes) and traffic.stride(load, row[-1]) > 1
    return is_spaced or traffic.is_gathered(load, row)


def _side_by_side(lanes: Spread, row: Spread, gpu: Gpu, block: int | None) -> Schedule:
    """With as many rows as fill a block."""
    return Schedule(replace(lanes, threads=max(1, (block or gpu.small_block) // row.threads)), row)


def _batch_groups(plan: Plan, row: Spread, gpu: Gpu) -> int:
    """The most that a thread takes of a row while it leaves room for other blocks."""
    batch = gpu.tuning.batch
    batches = ceil_div(traffic.heavy_loads(plan), batch.loads)
    return min(max(1, batch.points // row.width // batches), gpu.tuning.held_groups)


def _streamed_groups(plan: Plan, row: Spread, gpu: Gpu) -> int:
    """As many as a streamed row of float32 takes at a time, if the registers have room."""
    return min(_batch_groups(plan, row, gpu), gpu.tuning.streamed_points // VECTOR_WORDS)


def _lanes_together(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu) -> int:
    """A thread takes several lanes if they lie inside the row in memory, or share most work."""
    inner, leader, tuning = lanes[-1], traffic.heavy(plan)[0], gpu.tuning
    along_row = [value for value in plan.values if not value.axes.isdisjoint(plan.row)]
    shared = sum(value.cost for value in along_row if value.axes.isdisjoint(inner))
    share_work = traffic.is_over_pairs(plan) and 2 * shared > sum(v.cost for v in along_row)
    if extent_of(inner) <= tuning.short_run:
        inside = traffic.stride(leader, inner[-1]) < traffic.stride(leader, row[-1][-1])
        return extent_of(inner) if inside or share_work else 1
    blocks = extent_of(plan.lanes) * (plan.partials or 1)
    spare = power_below(blocks / (tuning.wanted_blocks * gpu.multiprocessors))
    return math.gcd(extent_of(inner), min(tuning.unroll, spare)) if share_work else 1


def _split_rows(plan: Plan, lanes: Spread, row: Spread, gpu: Gpu, block: int | None) -> Schedule:
    """Each partial result needs a block, which must not have more threads than work."""
    threads = min(power_above(row.chunks / plan.partials), block or gpu.row_block)
    unroll = min(ceil_div(row.chunks, plan.partials * threads), _streamed_groups(plan, row, gpu))
    return _side_by_side(lanes, replace(row, unroll=unroll, threads=threads), gpu, block)


def _held_by_a_block(
    plan: Plan, lanes: Spread, row: Spread, gpu: Gpu, block: int | None
) -> Schedule | None:
    to_fill_gpu = gpu.multiprocessors * gpu.busy_threads // lanes.extent
    wanted = max(to_fill_gpu, _threads_to_merge_stores(plan, row, gpu))
    threads = _row_threads(row, _batch_groups(plan, row, gpu), wanted, gpu, block)
    if threads is None:
        return None
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    waves = lanes.extent * threads / gpu.wave_threads
    if waves >= gpu.tuning.short_row_waves and not row.realigned:
        loaded = row.points * traffic.heavy_loads(plan)
        lanes = replace(lanes, unroll=power_below(gpu.tuning.fewest_loaded / loaded))
    return _side_by_side(lanes, row, gpu, block)


def _threads_to_merge_stores(plan: Plan, row: Spread, gpu: Gpu) -> int:
    """Enough that a warp's stores lie close together, or else that each fills two sectors."""
    size = traffic.record_bytes(plan, row.runs[-1][-1])
    if not size:
        return 1
    close = row.extent * size / traffic.MERGED_SPAN
    filling = 2 * gpu.sector_bytes / (row.width * size)
    return power_above(min(close, filling))


def _row_threads(
    row: Spread, most_groups: int, wanted: int, gpu: Gpu, block: int | None
) -> int | None:
    """The threads that hold a row with the least waste. Few rows want about `wanted` each."""
    groups, most = row.chunks, block or gpu.row_block
    choices = [1 << n for n in range(most.bit_length())]
    choices += [] if block else range(3 * WARP, most, WARP)
    # A row's threads should move whole sectors together, and few rows should fill the GPU.
    together = min(power_below(max(groups / 3, row.width / 2)), max(WARP // row.width, 4))
    fewest = min(max(wanted, together), power_below(groups), most)
    fitting = [n for n in choices if n >= fewest and ceil_div(groups, n) <= most_groups]

    def work(threads: int) -> float:
        """In points. Each round of shuffles costs a thread about half of one, and a barrier two."""
        exchange = math.log2(threads) / 2 + 2 * (threads > WARP)
        return threads * (ceil_div(groups, threads) * row.width + exchange)

    return min(fitting, key=work, default=None)


def _long_rows(plan: Plan, lanes: Spread, row: Spread, gpu: Gpu) -> Schedule:
    """Rows that are read more than once stay in the registers of a cluster, if they fit."""
    unroll = max(1, gpu.tuning.streamed_points // row.width // traffic.heavy_loads(plan))
    streamed = replace(row, unroll=unroll, threads=LARGEST_BLOCK)
    if lanes.extent * 2 <= gpu.multiprocessors:  # too few to fill the GPU with a block each
        filled = ceil_div(row.chunks, LARGEST_BLOCK)
        cluster = min(gpu.largest_cluster, filled, gpu.multiprocessors // lanes.extent)
        unroll = min(2 * unroll, ceil_div(filled, cluster))
        return Schedule(lanes, replace(streamed, unroll=unroll), cluster=cluster)
    if _streams_well(plan, row, gpu):
        return Schedule(lanes, streamed)
    # Where a row cannot be held: the fewer rows at once, the more hits in the L2 cache.
    swept_again = Schedule(lanes, streamed, cluster=gpu.largest_cluster)
    return _held_by_a_cluster(plan, lanes, row, gpu) or swept_again


def _streams_well(plan: Plan, row: Spread, gpu: Gpu) -> bool:
    """Whether a row is read only once, or so often that it had better stay in the L1 cache."""
    row_bytes = row.extent * sum(access.buffer.dtype.itemsize for access in traffic.heavy(plan))
    only_reads = not any(store.axes & row.axes for store in plan.stores)
    passes = passes_over_memory(plan)
    return passes == 1 or (passes > 2 and only_reads and row_bytes <= gpu.tuning.cached_row_bytes)


def _held_by_a_cluster(plan: Plan, lanes: Spread, row: Spread, gpu: Gpu) -> Schedule | None:
    tuning, large, largest = gpu.tuning, gpu.row_block, gpu.largest_cluster
    points = tuning.held_points // traffic.heavy_loads(plan)
    groups = points // row.width
    if largest > 1 or row.width < VECTOR_WORDS:  # else only a second sweep could take the rest
        groups = min(groups, tuning.held_groups)
    for threads, most_blocks in ((large, 1), (tuning.block, largest), (large, largest)):
        if groups and (cluster := ceil_div(row.chunks, threads * groups)) <= most_blocks:
            # A block that is alone on its multiprocessor computes while nothing loads.
            stalls = threads == large and plan.instructions > tuning.prefetch_instructions
            return Schedule(
                lanes,
                replace(row, unroll=ceil_div(row.chunks, threads * cluster), threads=threads),
                cluster=cluster,
                prefetch_blocks=gpu.multiprocessors // cluster if stalls else 0,
                resident_blocks=large // threads,
            )
    return None
