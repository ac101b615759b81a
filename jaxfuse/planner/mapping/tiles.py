"""Teams for stencils: each thread keeps a patch of the field, and each block a tile of threads.

Tiles overlap, so that a block can take several steps before it has to wait for the others. Deeper
ghosts mean fewer such waits, and more repeated work. `launch.halos` works out the rest.
"""

import math
from collections.abc import Iterator, Sequence

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.gpu import LARGEST_BLOCK, VECTOR_WORDS
from jaxfuse.ir.plan import TeamForm, Tile
from jaxfuse.ir.powers import ceil_div, power_above
from jaxfuse.planner import limits
from jaxfuse.planner.mapping.problem import Problem, is_stencil
from jaxfuse.planner.mapping.teams import Side, Team

_MOST_SIDES = 3
_STAGGER = 4  # elements by which the fields of one problem may differ along a side
_THREADS = (256, 512, 128, 64)  # that own cells in a block, for which patches are proposed
_PERIODS = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # steps between refreshes that tiles are tried for
_LARGEST_PATCH = 256


def tiled_teams(problem: Problem, blocks: int) -> Iterator[Team]:
    """One for each of a few patches. How its threads fall into tiles is settled later."""
    long = [found for found in problem.state if found.extent >= limits.FIELD_SIDE]
    long = [x for x in long if sum(y.extent > x.extent for y in long) < _MOST_SIDES][:_MOST_SIDES]
    is_field = len(long) > 1 and not problem.has_products  # which a gather does not hide
    if blocks < 2 or not (is_field or any(map(is_stencil, long))):
        return
    extents = [found.extent for found in long]
    for shape in ([n for n in each if n >= limits.FIELD_SIDE] for each in problem.shapes):
        if len(shape) == len(long) and all(abs(a - b) <= _STAGGER for a, b in zip(shape, extents)):
            extents = [*map(max, shape, extents)]
    cells = (power_above(math.prod(extents) / (blocks * threads)) for threads in _THREADS)
    for patch in dict.fromkeys(_patch(extents, n) for n in cells if n <= _LARGEST_PATCH):
        threads = [*map(ceil_div, extents, patch)]
        if min(threads) > 1:
            sides = tuple(
                Side(Axis(n), Axis(1), w, is_blocked=True) for n, w in zip(threads, patch)
            )
            pinned = dict(zip(long, sides, strict=True)) if len(set(long)) == len(long) else {}
            whole = tuple(Tile(n, 0) for n in threads)
            yield Team(sides, pinned, TeamForm(blocks, is_grid=True, tiles=whole))


def _patch(extents: Sequence[int], cells: int) -> tuple[int, ...]:
    """Near a cube, which has the fewest neighbours. The last side grows first, for vectors."""
    patch = [1] * len(extents)
    while math.prod(patch) < cells:
        shortest = [d for d, width in enumerate(patch) if width == min(patch)]
        patch[shortest[-1 if patch[-1] < VECTOR_WORDS else 0]] *= 2
    return tuple(map(_dividing, extents, patch))


def _dividing(extent: int, width: int) -> int:
    """A near divisor, if any. Without one, a periodic boundary moves a patch on each step."""
    near = (n for n in range(width, width + width // 2 + 1) if extent % n == 0)
    return next(near, width)


def tilings(team: Team, reach: float) -> Iterator[TeamForm]:
    """For ever deeper ghosts, the smallest tiles. `reach` is how many cells a step looks afar."""
    threads, widths = [side.threads for side in team.sides], [side.widest for side in team.sides]
    depths = (tuple(math.ceil(max(n * reach, 1) / w) for w in widths) for n in _PERIODS)
    for ghosts in dict.fromkeys(depths):
        forms = (_form(threads, ghosts, counts) for counts in _splits(threads, team.form.blocks))
        best = min(forms, key=lambda form: (form.threads_in_block(0), form.blocks), default=None)
        if best and best.threads_in_block(0) <= LARGEST_BLOCK:
            yield best


def period_of(team: Team, reach: float) -> int:
    """About how many steps its ghosts last."""
    depths = (tile.ghosts * side.widest for tile, side in zip(team.form.tiles, team.sides))
    return max(int(min(filter(None, depths)) / max(reach, 1 / _PERIODS[-1])), 1)


def _splits(threads: Sequence[int], blocks: int) -> Iterator[tuple[int, ...]]:
    """The ways to cut the sides into at most so many tiles, and into more than one."""
    *others, last = threads
    heads: list[tuple[int, ...]] = [()]
    for n in others:
        heads = [(*x, k) for x in heads for k in range(1, min(n, blocks // math.prod(x)) + 1)]
    for head in heads:
        for count in {1, min(last, blocks // math.prod(head))}:
            if math.prod(head) * count > 1:
                yield *head, count


def _form(threads: Sequence[int], ghosts: Sequence[int], counts: Sequence[int]) -> TeamForm:
    owned = [*map(ceil_div, threads, counts)]
    tiles = tuple(
        Tile(own, depth if own < n else 0) for own, depth, n in zip(owned, ghosts, threads)
    )
    return TeamForm(math.prod(map(ceil_div, threads, owned)), is_grid=True, tiles=tiles)
