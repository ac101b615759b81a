"""Schedules for plans whose points are all independent: flat, by odd rows, or in tiles."""

import math

from jaxfuse.ir.plan import Load, Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import (
    BLOCK,
    Gpu,
    Run,
    Schedule,
    Spread,
    ceil_div,
    power_above,
    power_below,
)

THREAD_POINTS = 32  # the most that a thread takes
THREAD_INSTRUCTIONS = 2048  # for all its points, past which it takes no second group
INSTRUCTIONS_A_BYTE = 10  # past which arithmetic binds a kernel, not memory
CHEAP_POINT = 32  # instructions, up to which even a small array keeps its wide accesses
FULL_WAVE = 8  # blocks that a multiprocessor runs at once
ODD_ROW_BLOCKS = 4  # that an odd row must fill to get blocks of its own
SQUARE = 4  # points along each side of what a thread owns in a tile
TILE_SIDE = 16  # threads, where both sides are long


def schedule_elementwise(
    plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool
) -> Schedule:
    if not runs:
        return Schedule(Spread(threads=BLOCK))
    return _tiles(plan, runs) or _odd_rows(plan, runs) or _flat(plan, runs, gpu, shares_launch)


def _flat(plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool) -> Schedule:
    """Walks the domain as one flat array, so dense operands stay wide on rows of any length."""
    width = min(traffic.vector_width(traffic.heavy(plan), runs[-1][-1]), power_above(plan.size))
    # A small array is done soonest when every multiprocessor has a share.
    share = power_below(plan.size / (gpu.multiprocessors * BLOCK))
    unroll = min(
        2 if _second_group_pays(plan, width) else 1,
        THREAD_POINTS // width,
        power_below(THREAD_INSTRUCTIONS / max(plan.instructions * width, 1)),
        power_below(share / (FULL_WAVE * width)),
    )
    if shares_launch:
        return Schedule(Spread(runs, width, unroll, BLOCK))
    if plan.instructions > CHEAP_POINT:
        width = min(width, share)
    return Schedule(Spread(runs, width, unroll, BLOCK // unroll))


def _second_group_pays(plan: Plan, width: int) -> bool:
    """One wide load a thread saturates memory. More points pay where they share work."""
    accesses = traffic.heavy(plan)
    loads = [access for access in accesses if isinstance(access, Load)]
    read = {load.buffer for load in loads}
    loaded = sum(buffer.dtype.itemsize for buffer in read)
    moved = sum(buffer.dtype.itemsize for buffer in {access.buffer for access in accesses})
    computes = plan.instructions > INSTRUCTIONS_A_BYTE * moved
    overlaps = len(loads) > 2 * len(read)
    return computes or overlaps or loaded * width < traffic.WIDEST_ACCESS


def _odd_rows(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """In a flat walk a group may straddle two odd rows, so each point would redo its row's work."""
    if len(runs) < 2:
        return None
    length, inner = extent_of(runs[-1]), frozenset(runs[-1])
    width = traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    has_row_work = any(value.axes and not value.axes & inner for value in plan.values)
    if length % width == 0 or length < ODD_ROW_BLOCKS * BLOCK * width or not has_row_work:
        return None
    return Schedule(Spread(runs[:-1]), Spread(runs[-1:], width, 1, BLOCK, realigned=True))


def _tiles(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """Where operands run in opposite directions, a thread owns a square and moves both wide."""
    accesses, (*outer, inner) = traffic.heavy(plan), runs
    crossings = (
        run
        for access in accesses
        for run in outer
        if traffic.stride(access, run[-1]) == 1
        and traffic.stride(access, inner[-1]) > traffic.MOST_INTERLEAVED
    )
    if (crossing := next(crossings, None)) is None:
        return None

    def side(some: tuple[Run, ...], threads: int) -> Spread:
        widest = min(traffic.vector_width(accesses, some[-1][-1]), SQUARE)
        width = math.gcd(widest, extent_of(some[-1]))
        return Spread(some, width, SQUARE // width, threads)

    down, across = (power_above(ceil_div(extent_of(run), SQUARE)) for run in (crossing, inner))
    across = min(across, BLOCK // min(down, TILE_SIDE))
    others = (run for run in outer if run != crossing)
    return Schedule(side((*others, crossing), BLOCK // across), side((inner,), across))
