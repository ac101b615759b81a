"""Sizes up one problem of a loop, for the first guess at its team."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jaxfuse.ir.gpu import WORD
from jaxfuse.ir.powers import ceil_div
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.teams import SHORTEST_DEALT
from jaxfuse.planner.rules import MOVES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES
from jaxfuse.planner.rules.reductions import Reduction, terms_of


@dataclass(frozen=True)
class Problem:
    """What one lane of a loop is made of."""

    state: Sequence[Dimension]  # the long dimensions of its largest carry, in order
    shapes: Sequence[Sequence[int]]  # of all the carries that a step rewrites
    longest: int  # dimension of any array
    points: int  # of the largest domain, with the terms of a reduction
    carried: int  # words
    weights: int  # words, of its products
    has_products: bool  # or other reductions with many results

    @property
    def has_records(self) -> bool:
        """Whether its state has a few values for each element, as a particle has a position."""
        return any(len(x) > 1 and 1 < x[-1] < SHORTEST_DEALT <= x[-2] for x in self.shapes)


def problem_of(
    loop: LoopNode, facts: Facts, lanes: Collection[Dimension], extents: Sequence[int]
) -> Problem:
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
    rewritten = [carry.current for carry in loop.all_carries() if facts.rewrites(carry)]
    computed = [n.output for n in nodes if family_of(n) not in MOVES or n.kind == "step"]
    products = [
        node for node in nodes if terms_of(node) >= limits.LONG_DIMENSION and size(node.output) > 1
    ]
    weights = {var for node in products for var in node.inputs if var in loop.inputs}
    # A vector that is only added to, such as the gradient of a bias, follows the other state.
    totals = {total.current for total in totals_in(loop)}
    following = {
        var for var in totals if sum(d.extent >= limits.LONG_DIMENSION for d in own(var)) < 2
    }
    widest = max(
        rewritten,
        key=lambda var: (var not in following and size(var) >= limits.LONG_DIMENSION, size(var)),
        default=None,
    )
    state = own(widest) if widest else []
    return Problem(
        state=[found for found in state if found.extent >= limits.LONG_DIMENSION],
        shapes=[[found.extent for found in own(var)] for var in rewritten],
        longest=max((d.extent for var in (*rewritten, *computed) for d in own(var)), default=1),
        points=max((size(n.output) * max(terms_of(n), 1) for n in nodes), default=1),
        carried=sum(map(words, rewritten)),
        weights=sum(map(words, weights)),
        has_products=bool(products),
    )


def is_stencil(found: Dimension) -> bool:
    """Whether its elements are shifted, as by `roll`, and meet in no product but a `vdot`."""
    cause = found.exchanged_by
    moves = cause is not None and (family_of(cause) is Family.VIEW or cause.kind in UPDATES)
    products = (Reduction(node) for node in found.reduced_by if node.kind == "dot_general")
    return moves and all(
        {*product.kept[0].values()} == {*product.kept[1].values()} for product in products
    )
