"""Schedules for transposes, where operands run in opposite directions.

`across` is the run along which the results lie in memory, and `down` the one along which some
operand does. A thread owns a patch of both, so that it can move either in wide accesses: 4 x 4
points, or `VECTOR_WORDS` each way. Where a warp touches many lines at once, half as wide is better.
"""

import math
from dataclasses import replace

from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WIDEST_ACCESS, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.ir.values import extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread


def schedule_tiles(plan: Plan, runs: tuple[Run, ...], gpu: Gpu) -> Schedule | None:
    *outer, across = runs
    size = traffic.heavy(plan)[0].buffer.dtype.itemsize
    if down := _ending_in_crossing(plan, outer, across, 1):
        return _of_elements(plan, down, across, size, gpu)
    cell = extent_of(across)
    is_small = cell <= gpu.tuning.small_cell and cell * size < gpu.sector_bytes
    if outer and is_small and (down := _ending_in_crossing(plan, outer[:-1], outer[-1], cell)):
        return _of_cells(down, outer[-1], across, size, gpu)
    return None


def _ending_in_crossing(plan: Plan, outer: list[Run], across: Run, cell: int) -> tuple[Run, ...]:
    """The outer runs, with one last that some access lies along; none if there is no such."""
    for access in traffic.heavy(plan):
        for run in outer:
            if traffic.stride(access, run[-1]) == cell < traffic.stride(access, across[-1]):
                return (*(other for other in outer if other != run), run)
    return ()


def _of_elements(
    plan: Plan, down: tuple[Run, ...], across: Run, size: int, gpu: Gpu
) -> Schedule | None:
    height, length, block = extent_of(down[-1]), extent_of(across), gpu.tuning.block
    if length <= gpu.tuning.narrow_tile and length * size % gpu.sector_bytes:
        return None
    tall, wide = (traffic.dividing_width(plan, run) for run in (down[-1], across))
    if height <= gpu.tuning.short_run:  # such as the channels of a picture
        threads = min(power_above(length / wide), block)
        row = Spread((across,), wide, 1, threads)
        return Schedule(Spread(down, height, 1, block // threads), row)
    if length % VECTOR_WORDS:
        return _with_odd_rows(down, across, tall, wide, size, gpu)

    def side(runs: tuple[Run, ...], widest: int, threads: int) -> Spread:
        width = math.gcd(widest, VECTOR_WORDS)
        return Spread(runs, width, VECTOR_WORDS // width, threads)

    threads = _threads_across(ceil_div(height, VECTOR_WORDS), ceil_div(length, VECTOR_WORDS), block)
    return Schedule(side(down, tall, block // threads), side((across,), wide, threads))


def _with_odd_rows(
    down: tuple[Run, ...], across: Run, tall: int, wide: int, size: int, gpu: Gpu
) -> Schedule:
    """Such rows start anywhere. A whole warp along one fills all but the ends of its sectors."""
    warps, unroll = ceil_div(extent_of(across), WARP * wide), 1
    if warps > 1:
        tall = min(tall, max(WIDEST_ACCESS // 2 // size, 1))
        is_narrow = warps <= gpu.tuning.narrow_tile_warps
        unroll = 2 if tall < VECTOR_WORDS or (tall == VECTOR_WORDS and is_narrow) else 1
    lanes = Spread(down, tall, VECTOR_WORDS if tall == 1 else 1, gpu.tuning.block // WARP)
    if warps > 1 and (height := extent_of(down[-1])) <= WARP:
        # One block takes short records whole. Two would each read sectors of which they use a part.
        lanes = replace(lanes, unroll=ceil_div(height, tall * lanes.threads))
        unroll = max(unroll, power_below(gpu.tuning.unroll / (lanes.points * wide)))
    return Schedule(lanes, Spread((across,), wide, unroll, WARP))


def _of_cells(
    down: tuple[Run, ...], across: Run, cell: Run, size: int, gpu: Gpu
) -> Schedule | None:
    """A few elements stay together, such as the channels of a picture that is rotated."""
    count, length, block = extent_of(cell), extent_of(across), gpu.tuning.block
    if length <= gpu.tuning.narrow_tile:
        return None
    cells_per_access = WIDEST_ACCESS / (count * size)
    tall = min(max(power_above(cells_per_access), 2), VECTOR_WORDS)
    wide = min(power_above(cells_per_access / 2), VECTOR_WORDS)
    threads = _threads_across(ceil_div(extent_of(down[-1]), tall), ceil_div(length, wide), block)
    row = Spread((across, cell), wide * count, 1, threads)
    return Schedule(Spread(down, tall, 1, block // threads), row)


def _threads_across(patches_down: int, patches_across: int, block: int) -> int:
    """A square of threads, unless one side has too few patches for that."""
    threads_down = min(power_above(patches_down), power_above(math.sqrt(block)))
    return min(power_above(patches_across), block // threads_down)
