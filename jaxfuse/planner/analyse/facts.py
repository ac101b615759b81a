"""All that is known of one loop nest, for the stages that rewrite and map it."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension, Dimensions, Role, dimensions_in
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.slices import Slices, slices_in
from jaxfuse.planner.analyse.uses import Use, uses_in
from jaxfuse.planner.analyse.votes import divisible_votes
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.rules.indexing import window_sizes
from jaxfuse.planner.rules.reductions import Reduction


@dataclass(frozen=True)
class Facts:
    dimensions: Dimensions
    uses: Mapping[Var, Use]
    slices: Mapping[Carried, Slices]
    divisible_votes: Set[Var]

    def rewrites(self, carry: Carried) -> bool:
        """Whether a step writes most of it, if only by `u.at[1:-1, 1:-1].add(...)`."""
        if carry not in self.slices:
            return True
        windows = map(window_sizes, self.slices[carry].all_updates)
        return 2 * sum(map(math.prod, windows)) > carry.current.size

    def swept_by(self, reduction: Reduction) -> list[Dimension | None]:
        """The class of each dimension that a reduction's terms run along, if state flows there."""
        operands = [self.dimensions.get(var, {}) for var in reduction.node.inputs]
        return [
            next((dims[d] for dims, d in zip(operands, same, strict=True) if d in dims), None)
            for same in zip(*reduction.reduced, strict=True)
        ]

    def can_wait(self, reduction: Node) -> bool:
        """Whether a reduction could be done after the loop."""
        use = self.uses[reduction.output]
        is_sum = reduction.kind in ("reduce_sum", "dot_general")
        return Use.STEP not in use and (is_sum or Use.TOTAL not in use)

    def lanes_under(self, reduction: Reduction) -> list[int]:
        """Which dimensions of its terms would be batch if it, and those like it, left the loop."""
        if is_vote(reduction.node) or not self.can_wait(reduction.node):
            return []
        is_long = reduction.length > limits.LONG_SUM

        def is_freed(found: Dimension | None) -> bool:
            if found is None:  # of xs or constants
                return is_long
            return found.role is Role.REDUCED and all(map(self.can_wait, found.reduced_by))

        return [n for n, found in enumerate(self.swept_by(reduction)) if is_freed(found)]


def analyse(loop: LoopNode) -> Facts:
    slices, uses = slices_in(loop), uses_in(loop, totals_in(loop))
    return Facts(dimensions_in(loop, slices, loop.votes), uses, slices, divisible_votes(loop))
