"""Schedules for reductions: a thread, a warp, a block or a cluster of blocks for each row."""

import math
from dataclasses import replace

from jaxfuse.ir.plan import Load, Plan, Reduce, Value, extent_of, postorder
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

WARP = 32
BATCH_POINTS = 32  # that a thread takes of a row at a time, with room for other blocks beside it
HELD_POINTS = 104  # that it can keep in 128 registers, if it reads only one array
LARGEST_CLUSTER = 8
SHORT_LANE_RUN, SHORT_ROW_RUN = 4, 16  # innermost extents that one thread takes whole
L1_SHARE = 110 << 10  # bytes, for each of two blocks
SHORTEST_REALIGNED = 256  # groups in an odd row, from which its two ragged ends cost little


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
        if length <= 4 and not plan.folded:  # whole rows side by side are aligned again
            together = min(width // row.width, power_below(BATCH_POINTS / length))
            return Schedule(Spread(lanes, together, threads=block or 128), Spread(runs, length))
        if length >= SHORTEST_REALIGNED * width:
            row = Spread(runs, width, realigned=bool(lanes))

    if not row.realigned and (short := _short_lanes(plan, lanes, runs)):
        threads = min(power_above(row.chunks / (plan.parts or 1)), block or 256)
        beside = Spread(lanes, short, threads=max(1, (block or 128) // threads))
        return Schedule(beside, replace(row, threads=threads))

    rows = extent_of(plan.lanes)
    most_unroll = min(max(1, BATCH_POINTS // row.width // math.ceil(loads / 3)), 16)
    if plan.folded:  # each part needs a block, which must not have more threads than work
        threads = min(power_above(row.chunks / plan.parts), block or 512)
        unroll = min(most_unroll, 4, ceil_div(row.chunks, plan.parts * threads))
        beside = Spread(lanes, threads=max(1, (block or 128) // threads))
        return Schedule(beside, replace(row, unroll=unroll, threads=threads))
    threads = _row_threads(row, most_unroll, gpu.multiprocessors * 512 // rows, block)
    if threads is None:
        if block:
            return Schedule(Spread(lanes), replace(row, unroll=min(most_unroll, 4), threads=block))
        return _long_rows(plan, Spread(lanes), row, loads, gpu)
    row = replace(row, unroll=ceil_div(row.chunks, threads), threads=threads)
    plenty = rows * threads >= gpu.multiprocessors * 8192 and not row.realigned
    lane_unroll = power_below(6 / (row.points * loads)) if plenty else 1
    return Schedule(Spread(lanes, 1, lane_unroll, max(1, (block or 128) // threads)), row)


def _short_lanes(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...]) -> int:
    """How many lanes lie inside the row in memory, or share its loads, if they are few."""
    if not lanes or extent_of(lanes[-1]) > SHORT_LANE_RUN:
        return 0
    leader = traffic.heavy(plan)[0]
    inside = traffic.stride(leader, lanes[-1][-1]) < traffic.stride(leader, row[-1][-1])
    return extent_of(lanes[-1]) if inside else 0


def _row_threads(row: Spread, most_unroll: int, wanted: int, block: int | None) -> int | None:
    """The threads that hold a row with the least waste. Few rows want about `wanted` each."""
    groups = row.chunks
    choices = [1 << n for n in range(10) if 1 << n <= (block or 512)]
    choices += [] if block else range(3 * WARP, 512, WARP)
    # A row's threads should move whole sectors together, and few rows should fill the GPU.
    together = min(power_below(max(groups / 3, row.width / 2)), max(WARP // row.width, 4))
    fewest = min(max(wanted, together), power_below(groups), block or 512)
    fitting = [n for n in choices if n >= fewest and ceil_div(groups, n) <= most_unroll]

    def work(threads: int) -> float:
        """In points. Each round of shuffles costs a thread about half of one, and a barrier two."""
        exchange = math.log2(threads) / 2 + 2 * (threads > WARP)
        return threads * (ceil_div(groups, threads) * row.width + exchange)

    return min(fitting, key=work, default=None)


def _long_rows(plan: Plan, lanes: Spread, row: Spread, loads: int, gpu: Gpu) -> Schedule:
    """Rows that are read more than once stay in the registers of a cluster, if they fit."""
    largest, groups = LARGEST_CLUSTER if gpu.arch >= 90 else 1, row.chunks
    streamed = replace(row, unroll=max(1, 16 // row.width // loads), threads=1024)
    if lanes.extent * 2 <= gpu.multiprocessors:  # too few to fill the GPU with a block each
        cluster = min(largest, ceil_div(groups, 1024), gpu.multiprocessors // lanes.extent)
        unroll = min(2 * streamed.unroll, ceil_div(groups, 1024 * cluster))
        return Schedule(lanes, replace(streamed, unroll=unroll), cluster=cluster)
    row_bytes = row.extent * sum(a.buffer.dtype.itemsize for a in traffic.heavy(plan))
    only_reads = not any(store.axes & row.axes for store in plan.stores)
    passes = _passes_over_memory(plan)
    if passes == 1 or (passes > 2 and only_reads and row_bytes <= L1_SHARE):
        return Schedule(lanes, streamed)
    held = min(HELD_POINTS // loads // row.width, 16)
    for threads, most_blocks in ((512, 1), (256, largest), (512, largest)):
        if held and (cluster := ceil_div(groups, threads * held)) <= most_blocks:
            # A block that is alone on its multiprocessor computes while nothing loads.
            alone = threads == 512 and plan.instructions > 15
            return Schedule(
                lanes,
                replace(row, unroll=ceil_div(groups, threads * cluster), threads=threads),
                cluster=cluster,
                warm=gpu.multiprocessors // cluster if alone else 0,
                resident_blocks=512 // threads,
            )
    return Schedule(lanes, streamed, cluster=largest)  # the fewer rows at once, the more L2 hits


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
    inner = extent_of(row[-1]) if len(row) > 1 and extent_of(row[-1]) <= SHORT_ROW_RUN else 1
    width, length = (width, length) if inner == 1 else (1, length // inner)
    groups = extent_of(plan.lanes) // width
    lane_threads = block
    while lane_threads > 1 and block // lane_threads < length:
        too_few_blocks = groups * parts < lane_threads * gpu.multiprocessors * 4
        if not (lane_threads >= 2 * groups or (too_few_blocks and lane_threads > 8)):
            break
        lane_threads //= 2
    row_threads = block // lane_threads
    unroll = min(ceil_div(length, row_threads * parts), BATCH_POINTS // (width * inner), 8)
    return Schedule(
        Spread(runs, width, threads=lane_threads),
        Spread(row, inner, unroll, row_threads),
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
