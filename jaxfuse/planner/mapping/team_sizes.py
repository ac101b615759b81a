"""Proposes the teams that are worth working out for a loop: a few sizes around a first guess."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from jaxfuse.ir.gpu import LARGEST_BLOCK, MOST_REGISTERS, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, power_above, power_below
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.teams import Side, Team, grid, stretch
from jaxfuse.planner.rules import MOVES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES
from jaxfuse.planner.rules.reductions import terms_of

LONG = 8  # elements of a dimension, from which a team may pay
_FEWEST_POINTS = 2  # of the largest domain, for each thread
_HELD_WORDS = 128  # of weights and state that a thread is first guessed to hold
_LEANING = 2 / 3  # of the guess, around which sizes are tried: smaller teams repeat less work
_CLUSTER_POINTS = 8  # for each thread, below which a cluster would mostly wait at its barriers
_FEWEST_BLOCKS = 4  # of a cluster that one block could stand in for: two only pay for the barriers
_ROOMY_BLOCK = 256  # threads, the most that can have all the registers that a thread may


@dataclass(frozen=True)
class _Problem:
    """What one lane of a loop is made of."""

    state: Sequence[Dimension]  # the long dimensions of its largest carry, in order
    longest: int  # dimension of any array
    points: int  # of the largest domain, with the terms of a reduction
    carried: int  # words
    weights: int  # words, of its products
    has_products: bool  # or other reductions with many results


def teams_for(
    loop: LoopNode, facts: Facts, lanes: Collection[Dimension], extents: Sequence[int], gpu: Gpu
) -> list[Team]:
    """`lanes` are the classes that belong to no one problem, and `extents` those of its axes."""
    problem = _problem(loop, facts, lanes, extents)
    if problem.longest < LONG:
        return []
    words = problem.carried + problem.weights
    filling = min(gpu.multiprocessors * gpu.busy_threads / math.prod(extents), _ROOMY_BLOCK)
    most = problem.points / _FEWEST_POINTS if problem.has_products else problem.points
    guess = min(max(filling, words / _HELD_WORDS, WARP // 2), most, LARGEST_BLOCK // 2)
    sizes = [1 << n for n in range(1, LARGEST_BLOCK.bit_length()) if 1 << n < 2 * most]
    sizes.sort(key=lambda threads: abs(math.log2(threads / (_LEANING * guess))))
    forms = [(threads, 1) for threads in sizes[: limits.TEAM_SIZES]]
    if words * WORD > gpu.shared_bytes:
        clusters = (1 << n for n in range(1, gpu.largest_cluster.bit_length()))
        forms[:0] = [(blocks * _ROOMY_BLOCK, blocks) for blocks in clusters]
    elif (blocks := _idle_cluster(problem, math.prod(extents), gpu)) >= _FEWEST_BLOCKS:
        forms.insert(1, (blocks * _ROOMY_BLOCK, blocks))
    forms = [
        (n, b) for n, b in forms if problem.carried < min(n * MOST_REGISTERS, b * gpu.registers)
    ]
    shapes = {(*shape, b): None for n, b in forms for shape in _shapes(problem, n, b)}
    affordable = max(limits.TEAM_VISITS // max(sum(1 for _ in loop.operations()), 1), 2)
    return [_team(problem, *shape) for shape in list(shapes)[:affordable]]


def _idle_cluster(problem: _Problem, problems: int, gpu: Gpu) -> int:
    """The most blocks that each problem could have, of multiprocessors with nothing else to do."""
    worth = problem.points // (_ROOMY_BLOCK * _CLUSTER_POINTS)
    return power_below(min(gpu.multiprocessors // problems, gpu.largest_cluster, worth))


def _problem(
    loop: LoopNode, facts: Facts, lanes: Collection[Dimension], extents: Sequence[int]
) -> _Problem:
    def own(var: Var) -> list[Dimension]:
        """A dimension that no state flows along is taken for a lane if it is as long as one."""
        classes = facts.dimensions.get(var, {})
        missing = Counter(extents) - Counter(d.extent for d in classes.values() if d in lanes)
        found = []
        for d, extent in enumerate(var.shape):
            if d not in classes and missing[extent]:
                missing[extent] -= 1
            elif classes.get(d) not in lanes:
                found.append(classes.get(d) or Dimension(extent))
        return found

    def size(var: Var) -> int:
        return math.prod(found.extent for found in own(var))

    def words(var: Var) -> int:
        return size(var) * ceil_div(var.dtype.itemsize, WORD)

    nodes = list(loop.operations())
    rewritten = [c.current for each in loop.nest() for c in each.carries if c not in facts.slices]
    computed = [n.output for n in nodes if family_of(n) not in MOVES or n.kind == "step"]
    products = [node for node in nodes if terms_of(node) >= LONG and size(node.output) > 1]
    weights = {var for node in products for var in node.inputs if var in loop.inputs}
    # A vector that is only added to, such as the gradient of a bias, follows the other state.
    totals = {total.current for total in totals_in(loop)}
    following = {var for var in totals if sum(d.extent >= LONG for d in own(var)) < 2}
    widest = max(
        rewritten,
        key=lambda var: (var not in following and size(var) >= LONG, size(var)),
        default=None,
    )
    return _Problem(
        state=[found for found in own(widest) if found.extent >= LONG] if widest else [],
        longest=max((d.extent for var in (*rewritten, *computed) for d in own(var)), default=1),
        points=max((size(n.output) * max(terms_of(n), 1) for n in nodes), default=1),
        carried=sum(map(words, rewritten)),
        weights=sum(map(words, weights)),
        has_products=bool(products),
    )


def _shapes(problem: _Problem, threads: int, blocks: int) -> Iterator[tuple[int, int]]:
    """Grids of about so many threads, as (major, minor)."""
    if len(problem.state) > 1:
        height, width = (found.extent for found in _matrix(problem))
        square = power_above(math.sqrt(threads * width / height / 2))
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


def _matrix(problem: _Problem) -> list[Dimension]:
    longest = sorted(range(len(problem.state)), key=lambda d: -problem.state[d].extent)[:2]
    return [problem.state[d] for d in sorted(longest)]


def _team(problem: _Problem, major: int, minor: int, blocks: int) -> Team:
    leading = _matrix(problem)[-2 if minor > 1 and len(problem.state) > 1 else -1 :]
    sides, pinned = [], {}
    for n, (warps, within) in enumerate(grid(major, minor)[: 1 + (minor > 1)]):
        threads, found = warps.extent * within.extent, leading[n] if n < len(leading) else None
        if found and _is_stencil(found):
            sides.append(Side(warps, within, ceil_div(found.extent, threads), is_blocked=True))
        else:
            # With one width for all, a concatenation's pieces are dealt out as the whole is.
            widest = stretch(found.extent, threads) if found and n == 0 else VECTOR_WORDS
            sides.append(Side(warps, within, widest))
        if found and len(set(problem.state)) > 1:
            pinned[found] = sides[-1]
    return Team(tuple(sides), pinned, TeamForm(blocks))


def _is_stencil(found: Dimension) -> bool:
    cause = found.exchanged_by
    moves = cause is not None and (family_of(cause) is Family.VIEW or cause.kind in UPDATES)
    return moves and not any(node.kind == "dot_general" for node in found.reduced_by)
