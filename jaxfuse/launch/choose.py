"""Chooses a plan's schedule. The numbers here were tuned on an H100."""

import math
from dataclasses import replace

from jaxfuse.ir.plan import Load, Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.loops import schedule_loop
from jaxfuse.launch.rows import SHORT_LANE_RUN, SHORT_ROW_RUN, schedule_columns, schedule_rows
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

BLOCK = 256  # threads, and exactly those of every plan that shares a launch
MOST_POINTS = 32  # of one thread
INSTRUCTIONS_A_BYTE = 10  # past which arithmetic binds a kernel, not memory


def choose_schedule(plan: Plan, gpu: Gpu, shares_launch: bool = False) -> Schedule:
    lanes, row = traffic.runs_of(plan, plan.lanes), traffic.runs_of(plan, plan.row)
    if plan.loops:
        schedule = schedule_loop(plan, lanes, row, gpu)
    elif not row:
        schedule = (
            _tiles(plan, lanes)
            or _odd_rows(plan, lanes)
            or _elementwise(plan, lanes, gpu, shares_launch)
        )
    elif _lanes_are_innermost(plan, lanes, row):
        schedule = schedule_columns(plan, lanes, row, gpu, BLOCK)
    else:
        schedule = schedule_rows(plan, lanes, row, gpu, BLOCK if shares_launch else None)
    return completed(plan, schedule)


def completed(plan: Plan, schedule: Schedule) -> Schedule:
    """Fill in what follows from the rest: the numbers of blocks, and the width of indices."""
    lanes, row = schedule.lanes, schedule.row
    folds_row = bool(plan.folded) and plan.folded == plan.row
    lanes = replace(lanes, blocks=plan.parts if plan.folded and not folds_row else lanes.chunks)
    row = replace(
        row, blocks=plan.parts if folds_row else schedule.cluster if plan.row else row.chunks
    )
    padding = math.prod(
        max(s.chunks, s.blocks) * s.points * s.threads / s.extent for s in (lanes, row)
    )
    bits = max(schedule.index_bits, traffic.index_bits(plan, math.ceil(padding)))
    return replace(schedule, lanes=lanes, row=row, index_bits=bits)


def _lanes_are_innermost(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...]) -> bool:
    """Whether lanes are neighbours in memory, looking past a short run that a thread takes whole."""
    if not lanes or plan.folded == plan.lanes:
        return False
    lane, along = lanes[-1], row[-1]
    if len(row) > 1 and extent_of(along) <= SHORT_ROW_RUN:
        along = row[-2]
    elif extent_of(lane) <= SHORT_LANE_RUN and extent_of(along) > SHORT_ROW_RUN:
        return False
    leader = traffic.heavy(plan)[0]
    return 0 < traffic.stride(leader, lane[-1]) < traffic.stride(leader, along[-1])


def _elementwise(plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool) -> Schedule:
    """Walks the domain as one flat array, so dense operands stay wide on rows of any length."""
    if not runs:
        return Schedule(Spread(threads=BLOCK))
    accesses = traffic.heavy(plan)
    width = min(traffic.vector_width(accesses, runs[-1][-1]), power_above(plan.size))
    loads = [access for access in accesses if isinstance(access, Load)]
    loaded = sum(buffer.dtype.itemsize for buffer in {load.buffer for load in loads})
    moved = sum(buffer.dtype.itemsize for buffer in {access.buffer for access in accesses})
    # One wide load a thread saturates memory. More points pay where they share work.
    computes = plan.instructions > INSTRUCTIONS_A_BYTE * moved
    overlaps = len(loads) > 2 * len({load.buffer for load in loads})
    unroll = 2 if computes or overlaps or loaded * width < traffic.WIDEST_ACCESS else 1
    unroll = min(
        unroll, MOST_POINTS // width, power_below(2048 / max(plan.instructions * width, 1))
    )
    # A small array is done soonest when every multiprocessor has a share.
    share = power_below(plan.size / (gpu.multiprocessors * BLOCK))
    unroll = min(unroll, power_below(share / (8 * width)))
    width = min(width, share) if plan.instructions > 32 and not shares_launch else width
    threads = BLOCK // 2 if unroll > 1 and not shares_launch else BLOCK
    return Schedule(Spread(runs, width, unroll, threads))


def _odd_rows(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """In a flat walk a group may straddle two odd rows, so each point would redo its row's work."""
    if len(runs) < 2:
        return None
    length, inner = extent_of(runs[-1]), frozenset(runs[-1])
    width = traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    of_row = [value for value in plan.values if value.axes and not value.axes & inner]
    if length % width == 0 or length < 4 * BLOCK * width or not of_row:
        return None
    return Schedule(Spread(runs[:-1]), Spread(runs[-1:], width, 1, BLOCK, realigned=True))


def _tiles(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """Where operands run in opposite directions, a thread owns a square and moves both wide."""
    accesses = traffic.heavy(plan)
    crossing = next(
        (
            run
            for access in accesses
            for run in runs[:-1]
            if traffic.stride(access, run[-1]) == 1 and traffic.stride(access, runs[-1][-1]) > 4
        ),
        None,
    )
    if crossing is None:
        return None
    sides = []
    for run in (crossing, runs[-1]):
        width = math.gcd(min(traffic.vector_width(accesses, run[-1]), 4), extent_of(run))
        sides.append((width, 4 // width, power_above(ceil_div(extent_of(run), 4))))
    (lane_width, lane_unroll, lane_threads), (row_width, row_unroll, row_threads) = sides
    row_threads = min(row_threads, BLOCK // min(lane_threads, 16))
    others = tuple(run for run in runs[:-1] if run != crossing)
    return Schedule(
        Spread((*others, crossing), lane_width, lane_unroll, BLOCK // row_threads),
        Spread(runs[-1:], row_width, row_unroll, row_threads),
    )
