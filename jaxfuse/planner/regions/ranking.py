"""Finds the best mapping of a region's loop, and weighs it against what XLA would do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.mapping.rank import Option, choose
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.rewrite.rewriter import Version

_XLA_PASSES, _XLA_LAUNCHES = 5, 2  # for a running result, or for a level of a tree
_RUNNING_DOUBT = 4  # an estimate counts a sector for each store, also if a thread fills it in turn


@dataclass
class Contest:
    teams: Sequence[Team] = ()  # the only ones to try, if any
    running_us: float = 0  # that XLA takes for the running results, beside the other nodes
    doubt: float = 1  # times too high that a kernel's estimate may be
    effort: float = 0  # so far: the nodes that it has visited, and the code that it has accepted

    def winner(self, loop: LoopNode, facts: Facts, gpu: Gpu, others_us: float) -> LoopNode | None:
        """The loop with its mapping, unless XLA would be faster."""
        xla_us = self.running_us + others_us
        search = Search(gpu, self.doubt * xla_us, self.teams)
        listed = list(search.options(Version((loop,), loop, loop.outputs), facts))
        best = choose(listed, self.doubt * xla_us)
        self.effort += search.visits
        if not isinstance(best, Option):
            return None
        self.effort += best.phased.work.code_size
        return best.mapped(listed, xla_us).loop


def running_contest(running: Iterable[Node], teams: Sequence[Team], gpu: Gpu) -> Contest:
    passes = [_XLA_PASSES * node.output.nbytes for node in running]
    us = _XLA_LAUNCHES * gpu.launch_us * len(passes) + gpu.memory_us(sum(passes))
    return Contest(teams, us, _RUNNING_DOUBT)
