"""Schedules for transposes, where operands run in opposite directions.

`across` is the run along which the results lie in memory, and `down` the one along which some
operand does. A thread owns a small patch of both, and a warp a patch of those. Between them they
use whole sectors, and several of each cache line, both where they read and where they write.
"""

import math
from dataclasses import replace

from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.ir.values import Load, extent_of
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
            if math.ceil(traffic.pace(access, run[-1])) == cell < traffic.pace(access, across[-1]):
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

    def side(runs: tuple[Run, ...], widest: int, points: int, threads: int) -> Spread:
        width = math.gcd(widest, points)
        return Spread(runs, width, points // width, threads)

    # 4 x 4 bytes, 4 x 2 halves or 2 x 2 words are fastest, with a warp's threads down the block.
    narrowest = min(access.buffer.dtype.itemsize for access in traffic.heavy(plan))
    rows, columns, most_down = (4 if narrowest < WORD else 2), (4 if size == 1 else 2), WARP
    loads = (access for access in traffic.heavy(plan) if isinstance(access, Load))
    if size < WORD and any(traffic.stride(load, across[-1]) == 1 for load in loads):
        columns, most_down = 4, WARP // 2  # it loads both ways, as `x + x.T` does
    threads = _threads_across(min(2 * height / rows, most_down), length / columns, block)
    lanes = side(down, tall, rows, block // threads)
    return Schedule(lanes, side((across,), wide, columns, threads))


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
    square = min(extent_of(down[-1]) / tall, math.sqrt(block))
    threads = _threads_across(square, length / wide, block)
    row = Spread((across, cell), wide * count, 1, threads)
    return Schedule(Spread(down, tall, 1, block // threads), row)


def _threads_across(threads_down: float, patches_across: float, block: int) -> int:
    """The rest of a block, if there are that many patches."""
    return min(power_above(patches_across), block // power_above(threads_down))
