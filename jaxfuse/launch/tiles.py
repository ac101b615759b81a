"""Schedules for transposes, where operands run in opposite directions.

`across` is the run along which the results lie in memory, and `down` the one along which some
operand does. A thread owns a patch of both, so that it can move either in wide accesses.
"""

import math

from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.plan import Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import BLOCK, Run, Schedule, Spread, ceil_div, power_above

SQUARE = 4  # points along each side of a thread's patch
TILE_SIDE = 16  # threads, where both sides are long
NARROW = 16  # elements across, up to which a flat walk finds its operands in the L1 cache
FEW_WARPS = 4  # side by side, that a short row would take
SMALL_CELL = 8  # elements
SHORT_ACCESS = 8  # bytes, which suit the side where a warp touches many lines at once


def schedule_tiles(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    *outer, across = runs
    if down := _ending_in_crossing(plan, outer, across, 1):
        return _of_elements(plan, down, across)
    cell, size = extent_of(across), traffic.heavy(plan)[0].buffer.dtype.itemsize
    is_small = cell <= SMALL_CELL and cell * size < traffic.SECTOR
    if outer and is_small and (down := _ending_in_crossing(plan, outer[:-1], outer[-1], cell)):
        return _of_cells(down, outer[-1], across, size)
    return None


def _ending_in_crossing(plan: Plan, outer: list[Run], across: Run, cell: int) -> tuple[Run, ...]:
    """The outer runs, with one last that some access lies along; none if there is no such."""
    for access in traffic.heavy(plan):
        for run in outer:
            if traffic.stride(access, run[-1]) == cell < traffic.stride(access, across[-1]):
                return (*(other for other in outer if other != run), run)
    return ()


def _of_elements(plan: Plan, down: tuple[Run, ...], across: Run) -> Schedule | None:
    height, length = extent_of(down[-1]), extent_of(across)
    size = traffic.heavy(plan)[0].buffer.dtype.itemsize
    if length <= NARROW and length * size % traffic.SECTOR:
        return None
    tall, wide = (traffic.dividing_width(plan, run) for run in (down[-1], across))
    if height <= SQUARE:  # such as the channels of a picture, which a thread takes whole
        threads = min(power_above(length / wide), BLOCK)
        row = Spread((across,), wide, 1, threads)
        return Schedule(Spread(down, height, 1, BLOCK // threads), row)
    if length % SQUARE:
        return _with_odd_rows(down, across, tall, wide, size)

    def side(runs: tuple[Run, ...], widest: int, threads: int) -> Spread:
        width = math.gcd(widest, SQUARE)
        return Spread(runs, width, SQUARE // width, threads)

    threads = _threads_across(ceil_div(height, SQUARE), ceil_div(length, SQUARE))
    return Schedule(side(down, tall, BLOCK // threads), side((across,), wide, threads))


def _with_odd_rows(down: tuple[Run, ...], across: Run, tall: int, wide: int, size: int) -> Schedule:
    """Such rows start anywhere. A whole warp along one fills all but the ends of its sectors."""
    warps, unroll = ceil_div(extent_of(across), WARP * wide), 1
    if warps > 1:
        tall = min(tall, max(SHORT_ACCESS // size, 1))
        unroll = 2 if tall < SQUARE or (tall == SQUARE and warps <= FEW_WARPS) else 1
    lanes = Spread(down, tall, SQUARE if tall == 1 else 1, BLOCK // WARP)
    return Schedule(lanes, Spread((across,), wide, unroll, WARP))


def _of_cells(down: tuple[Run, ...], across: Run, cell: Run, size: int) -> Schedule | None:
    """A few elements stay together, such as the channels of a picture that is turned."""
    count, length = extent_of(cell), extent_of(across)
    if length <= NARROW:
        return None
    tall = min(max(power_above(traffic.WIDEST_ACCESS / (count * size)), 2), SQUARE)
    wide = min(power_above(SHORT_ACCESS / (count * size)), SQUARE)
    threads = _threads_across(ceil_div(extent_of(down[-1]), tall), ceil_div(length, wide))
    row = Spread((across, cell), wide * count, 1, threads)
    return Schedule(Spread(down, tall, 1, BLOCK // threads), row)


def _threads_across(patches_down: int, patches_across: int) -> int:
    return min(power_above(patches_across), BLOCK // min(power_above(patches_down), TILE_SIDE))
