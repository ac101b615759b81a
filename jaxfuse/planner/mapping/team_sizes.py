"""Proposes the teams that are worth working out for a loop: a few sizes around a first guess."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from jaxfuse.ir.gpu import LARGEST_BLOCK, MOST_REGISTERS, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.mapping.problem import Problem, is_stencil, problem_of
from jaxfuse.planner.mapping.teams import Side, Team, axes_of_sides, stretch
from jaxfuse.planner.mapping.tiles import tiled_teams

_FEWEST_POINTS = 2  # of the largest domain, for each thread
_HELD_WORDS = 128  # of weights and state that a thread is first guessed to hold
_STASHED_WORDS = 320  # and that it can, with its part of the shared memory
_LEANING = 2 / 3  # of the guess, around which sizes are tried: smaller teams repeat less work
_CLUSTER_POINTS = 8  # for each thread, below which a cluster would mostly wait at its barriers
_GRID_POINTS = 4096  # of the largest domain, from which a grid may pay
_RECORD_THREADS = 8  # that would meet in the same banks, if each read several records in a row
_FEWEST_BLOCKS = 4  # of a cluster that one block could stand in for: two only pay for the barriers
_ROOMY_BLOCK = 256  # threads, the most that can have all the registers that a thread may


def teams_for(
    loop: LoopNode, facts: Facts, lanes: Collection[Dimension], extents: Sequence[int], gpu: Gpu
) -> list[Team]:
    """`lanes` are the classes that belong to no one problem, and `extents` those of its axes."""
    problem = problem_of(loop, facts, lanes, extents)
    if problem.longest < limits.LONG_DIMENSION:
        return []
    words = problem.carried + problem.weights
    filling = min(gpu.multiprocessors * gpu.busy_threads / math.prod(extents), _ROOMY_BLOCK)
    most = problem.points / _FEWEST_POINTS if problem.has_products else problem.points
    guess = min(max(filling, words / _HELD_WORDS, WARP // 2), most, LARGEST_BLOCK // 2)
    powers = [1 << n for n in range(1, LARGEST_BLOCK.bit_length()) if 1 << n < 2 * most]
    powers.sort(key=lambda threads: abs(math.log2(threads / (_LEANING * guess))))
    sizes = [(threads, 1) for threads in powers[: limits.TEAM_SIZES]]  # in all, and blocks
    if words * WORD > gpu.shared_bytes:
        clusters = (1 << n for n in range(1, gpu.largest_cluster.bit_length()))
        sizes[:0] = [(blocks * _ROOMY_BLOCK, blocks) for blocks in clusters]
    elif (blocks := _idle_cluster(problem, math.prod(extents), gpu)) >= _FEWEST_BLOCKS:
        sizes.insert(1, (blocks * _ROOMY_BLOCK, blocks))
    shapes = {
        (*shape, blocks): None
        for threads, blocks in sizes
        if problem.carried < min(threads * MOST_REGISTERS, blocks * gpu.registers)
        for shape in _shapes(problem, threads, blocks)
    }
    affordable = max(limits.TEAM_VISITS // max(loop.operation_count, 1), 2)
    usual = [_team(problem, *shape) for shape in list(shapes)[:affordable]]
    return [*islice(_grids(problem, math.prod(extents), gpu), affordable), *usual]


def _grids(problem: Problem, problems: int, gpu: Gpu) -> Iterator[Team]:
    """Teams of many blocks. Those of all problems must be on the GPU at once."""
    if problem.points < _GRID_POINTS or not gpu.has_grids:
        return
    yield from tiled_teams(problem, gpu.multiprocessors // problems)
    if problem.weights * WORD > gpu.shared_bytes:  # each block keeps a part, for several problems
        fewest = power_above(problem.weights / (_ROOMY_BLOCK * _STASHED_WORDS))
        sizes = [(factor * fewest, _ROOMY_BLOCK) for factor in (2, 1, 4, 8)]
    else:
        worth = problem.points / (_ROOMY_BLOCK * _FEWEST_POINTS)
        most = power_below(min(gpu.multiprocessors / problems, worth))
        sizes = [(most, _ROOMY_BLOCK), (most, 2 * _ROOMY_BLOCK), (most // 4, _ROOMY_BLOCK)]
    for blocks, threads in sizes:
        if 1 < blocks <= gpu.multiprocessors:
            form = TeamForm(blocks, is_grid=True)
            shapes = _shapes(problem, blocks * threads, blocks)
            yield from (replace(_team(problem, *x, blocks), form=form) for x in islice(shapes, 1))


def _idle_cluster(problem: Problem, problems: int, gpu: Gpu) -> int:
    """The most blocks that each problem could have, of multiprocessors with nothing else to do."""
    worth = problem.points // (_ROOMY_BLOCK * _CLUSTER_POINTS)
    return power_below(min(gpu.multiprocessors // problems, gpu.largest_cluster, worth))


def _shapes(problem: Problem, threads: int, blocks: int) -> Iterator[tuple[int, int]]:
    """Sides for about so many threads, as (major, minor)."""
    if len(problem.state) > 1:
        height, width = (found.extent for found in _matrix(problem))
        square = min(power_above(math.sqrt(threads * width / height / 2)), WARP)
        minors = [(height, minor) for minor in (square, square // 2, 2 * square) if minor <= width]
    else:
        # The minor side takes the threads for which the major one has no elements.
        extents = dict.fromkeys([*(found.extent for found in problem.state), problem.longest])
        minors = [(extent, max(threads // power_above(extent), 1)) for extent in extents]
        minors = [(extent, minor) for extent, minor in minors if minor == 1 or problem.has_products]
    for extent, minor in minors:
        if 1 <= minor <= WARP and 1 < (major := threads // minor) < 2 * extent:
            yield major if blocks > 1 else _trimmed(major, minor, extent), minor


def _trimmed(major: int, minor: int, extent: int) -> int:
    """Without the warps that would have no elements: 100 of them need 13 warps of 8, not 16."""
    within = min(major, WARP // minor)
    return ceil_div(ceil_div(extent, ceil_div(extent, major)), within) * within


def _matrix(problem: Problem) -> list[Dimension]:
    longest = sorted(range(len(problem.state)), key=lambda d: -problem.state[d].extent)[:2]
    return [problem.state[d] for d in sorted(longest)]


def _team(problem: Problem, major: int, minor: int, blocks: int) -> Team:
    leading = _matrix(problem)[-2 if minor > 1 and len(problem.state) > 1 else -1 :]
    sides, pinned = [], {}
    for n, (warps, within) in enumerate(axes_of_sides(major, minor)[: 1 + (minor > 1)]):
        threads, found = warps.extent * within.extent, leading[n] if n < len(leading) else None
        if found and is_stencil(found):
            sides.append(Side(warps, within, ceil_div(found.extent, threads), is_blocked=True))
        elif n == 1 and not found and problem.has_records and threads >= _RECORD_THREADS:
            sides.append(Side(warps, within, 1))
        else:
            # With one width for all, a concatenation's pieces are dealt out as the whole is.
            widest = stretch(found.extent, threads) if found and n == 0 else VECTOR_WORDS
            sides.append(Side(warps, within, widest))
        if found and len(set(problem.state)) > 1:
            pinned[found] = sides[-1]
    return Team(tuple(sides), pinned, TeamForm(blocks))
