"""Schedules for reductions down the columns, alone or beside reductions along the rows.

Where `block` is given the launch is shared, and a block must have exactly that many threads.
"""

from dataclasses import replace

from jaxfuse.ir.gpu import VECTOR_WORDS, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.ir.sweeps import passes_over_memory
from jaxfuse.ir.values import extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread


def lanes_are_innermost(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu) -> bool:
    """Whether lanes are neighbours in memory, past any short run that a thread takes whole."""
    if not lanes:
        return False
    lane, along, tuning = lanes[-1], row[-1], gpu.tuning
    if traffic.is_over_pairs(plan) and _pairs_suit_lanes(plan, lane, along, gpu):
        return True
    if _ends_in_short_run(plan, lanes, row, gpu):
        along = row[-2]
    elif extent_of(lane) <= tuning.short_run and extent_of(along) > tuning.short_reduced_run:
        return False
    leader = traffic.heavy(plan)[0]
    apart, terms_apart = traffic.pace(leader, lane[-1]), traffic.pace(leader, along[-1])
    if along[-1] in leader.axes and not terms_apart:
        return apart == 1  # rows of a table are looked up and summed, as in a bag of embeddings
    return 0 < apart < terms_apart


def _pairs_suit_lanes(plan: Plan, lane: Run, along: Run, gpu: Gpu) -> bool:
    """A warp of neighbouring lanes loads one term for all of them, and needs no shuffles.

    That pays where terms are records, such as points in space, or where lanes alone fill the GPU.
    """
    terms = [load for load in plan.loads if along[-1] in load.axes]
    coalesced = [load for load in terms if not traffic.is_scattered(load, lane[-1])]
    if any(traffic.is_scattered(load, along[-1]) for load in coalesced):
        return True
    if extent_of(lane) < gpu.line_threads or len(coalesced) < len(terms):
        return False
    are_many = 2 * extent_of(plan.lanes) >= gpu.wave_threads
    has_records = any(traffic.stride(load, along[-1]) > 1 for load in terms)
    return has_records or (are_many and passes_over_memory(plan) == 1)


def _ends_in_short_run(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu) -> bool:
    """As when pictures are pooled with their channels first. With those last, lanes are closer."""
    is_short = len(row) > 1 and extent_of(row[-1]) <= gpu.tuning.short_reduced_run
    return is_short and traffic.stride(traffic.heavy(plan)[0], lanes[-1][-1]) != 1


def schedule_columns(
    plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    """Neighbouring threads take neighbouring lanes, and the rest of the block shares their rows."""
    tuning, partials = gpu.tuning, plan.partials or 1
    if _ends_in_short_run(plan, lanes, row, gpu):
        lane_width, row_width = 1, extent_of(row[-1])
    else:
        # Few lanes go to as many blocks as they can.
        spare = extent_of(plan.lanes) * partials / (gpu.multiprocessors * gpu.line_threads)
        lane_width, row_width = min(traffic.dividing_width(plan, lanes[-1]), power_above(spare)), 1
        if held := _held_columns(
            plan, Spread(lanes, min(lane_width, VECTOR_WORDS)), row, gpu, block
        ):
            return held
    # Over pairs, lanes share what is loaded along the row even where they make no wide access.
    together = _lanes_sharing(plan, lanes, gpu) if lane_width == 1 else 1
    lane_groups = extent_of(plan.lanes) // (lane_width * together)
    row_groups = extent_of(plan.row) // row_width
    lane_threads = _threads_side_by_side(plan, lane_groups, row_groups, gpu)
    row_threads, points = tuning.block // lane_threads, lane_width * together * row_width
    unroll = min(
        ceil_div(row_groups, row_threads * partials),
        tuning.batch.points // points,
        tuning.unroll,
        # Half of the instruction cache already keeps a thread as busy as it can be.
        power_below(gpu.cached_instructions / 2 / max(plan.instructions * points, 1)),
    )
    return Schedule(
        Spread(lanes, lane_width, together, lane_threads),
        Spread(row, row_width, unroll, row_threads),
        lanes_adjacent=True,
    )


def _lanes_sharing(plan: Plan, lanes: tuple[Run, ...], gpu: Gpu) -> int:
    if len(lanes) > 1 or not traffic.is_over_pairs(plan):
        return 1
    blocks = extent_of(plan.lanes) * (plan.partials or 1) / gpu.line_threads
    return min(VECTOR_WORDS, power_below(blocks / (2 * gpu.multiprocessors)))


def _threads_side_by_side(plan: Plan, lane_groups: int, row_groups: int, gpu: Gpu) -> int:
    """How many of a block's threads go across the columns. Fewer make more and shorter blocks."""
    tuning = gpu.tuning
    is_cached = traffic.is_over_pairs(plan)  # so that a part of a cache line is no waste

    def are_too_many(threads: int) -> bool:
        blocks = lane_groups * (plan.partials or 1) / threads
        rows_per_thread = row_groups * threads // tuning.block
        half_idle = threads >= 2 * lane_groups
        padding = 1 + -lane_groups % threads / lane_groups
        wastes = padding > tuning.most_padding and traffic.is_compute_bound(plan, gpu, padding)
        few_blocks = blocks < tuning.wanted_blocks * gpu.multiprocessors
        # The blocks of a split reduction come in whole waves, so there is no tail.
        has_tail = not plan.partials and blocks < _tail_waves(plan, gpu) * gpu.wave_blocks
        long_tail = has_tail and rows_per_thread >= 2 * tuning.unroll
        return (
            half_idle
            or (blocks < gpu.filling_blocks and is_cached)
            or (few_blocks and threads > gpu.line_threads)
            or ((long_tail or wastes) and threads > 2 * gpu.line_threads)
        )

    threads = tuning.block
    while threads > 1 and tuning.block // threads < row_groups and are_too_many(threads):
        threads //= 2
    return threads


def _tail_waves(plan: Plan, gpu: Gpu) -> int:
    """Threads that share a gathered column each find their own indices, which outweighs a tail."""
    gathers = any(traffic.is_gathered(load, plan.row) for load in plan.loads)
    return 1 if gathers else gpu.tuning.tail_waves


def _held_columns(
    plan: Plan, lanes: Spread, row: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule | None:
    """Columns that would be read again stay in registers, beside as many others as still fit."""
    if plan.split or traffic.is_over_pairs(plan) or passes_over_memory(plan) == 1:
        return None
    length, loads = extent_of(plan.row), traffic.heavy_loads(plan)
    most_beside = power_above(lanes.chunks)
    usual, batch, line = gpu.tuning.block, gpu.tuning.batch.points, gpu.line_threads
    # Longer columns cost first occupancy, then whole cache lines, then the usual block.
    for threads, points, fewest_beside in (
        (usual, batch, line),
        (usual, 2 * batch, line),
        (usual, 2 * batch, line // 2),
        (gpu.row_block, 2 * batch, line // 2),
    ):
        rows = min(points // (lanes.width * loads), batch)
        if not rows or threads > (block or threads):
            continue
        row_threads = max(power_above(length / rows), threads // most_beside)
        if row_threads * min(fewest_beside, most_beside) <= threads:
            spread = Spread(row, 1, ceil_div(length, row_threads), row_threads)
            beside = replace(lanes, threads=threads // row_threads)
            return Schedule(beside, spread, lanes_adjacent=True)
    return None


def schedule_column_sums(
    plan: Plan, lanes: tuple[Run, ...], runs: tuple[Run, ...], gpu: Gpu, block: int | None
) -> Schedule:
    """Each block takes many rows, one after another, and each thread keeps sums for few columns."""
    tuning, loads = gpu.tuning, traffic.heavy_loads(plan)
    row = Spread(runs, traffic.dividing_width(plan, runs[-1]))
    threads = min(power_above(row.chunks), block or gpu.row_block)
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    block = block or max(threads, tuning.block)
    is_light = tuning.light_sums.holds(row.points, loads)  # then all blocks can run at once
    return Schedule(
        Spread(lanes, threads=block // threads),
        row,
        pipelined=tuning.pipelined_sums.holds(row.points, loads),
        resident_blocks=2 * gpu.row_block // block if is_light else 0,
    )
