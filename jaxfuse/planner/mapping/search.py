"""Works out the candidates of each version of a loop, and estimates their times."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.candidates import candidates
from jaxfuse.planner.mapping.cost import kernel_time, streaming_time
from jaxfuse.planner.mapping.mapping import faults_in
from jaxfuse.planner.mapping.phases import Phased, cut_into_phases
from jaxfuse.planner.mapping.rank import Option
from jaxfuse.planner.mapping.team_cost import may_gain_by_inner_loops
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.mapping.tiles import tilings
from jaxfuse.planner.mapping.xla_cost import moved_time
from jaxfuse.planner.rewrite.rewriter import Version


class Search:
    """Lists the options of a loop's versions. Few teams are tried for one that is far behind."""

    def __init__(
        self,
        gpu: Gpu,
        xla_us: float = math.inf,
        teams: Sequence[Team] = (),
        finalists: dict[Hashable, set[int]] | None = None,
    ) -> None:
        self.teams = teams  # the only ones to try, if any
        # The numbers of the best candidates of earlier loops. A model's layers are searched once.
        self.finalists = {} if finalists is None else finalists
        self.gpu, self.xla_us, self.lowest_price = gpu, xla_us, xla_us
        self.visits = 0  # to the nodes of bodies

    @property
    def has_done_enough(self) -> bool:
        """Whether it has searched long, and found a mapping far ahead of XLA."""
        is_ahead = limits.FAR_BEHIND * self.lowest_price < self.xla_us
        return is_ahead and self.visits > limits.SEARCH_VISITS

    def options(
        self, version: Version, facts: Facts, added_memory: float = 0, has_teams: bool = True
    ) -> Iterator[Option]:
        loop, gpu = version.loop, self.gpu
        moved, streaming = moved_time(version, gpu), streaming_time(loop, gpu)
        settled: set[Team] = set()  # whose mappings with inner loops need no try
        prices: dict[Hashable, list[float]] = {}  # by the lanes, and for grids apart
        outline, priced = (_outline(loop), has_teams), []
        finalists = self.finalists.get(outline)
        for number, mapping in enumerate(candidates(loop, facts, gpu, self.teams)):
            team = mapping.team
            if (team.sides and not has_teams) or (finalists and number not in finalists):
                continue
            tried = prices.setdefault((mapping.lanes, team.form.is_grid), []) if team.sides else []
            if team in settled or self._is_far_behind(tried):
                continue
            self.visits += loop.operation_count
            phased = cut_into_phases(loop, facts, mapping, self.gpu)
            verifier.check("cut_into_phases", faults_in(loop, phased.mapping))
            if team.sides and not may_gain_by_inner_loops(phased, gpu):
                settled.add(team)
            found = []
            for each in _in_all_forms(loop, phased, gpu):
                estimate = kernel_time(loop, each, gpu)
                estimate = replace(estimate, us=estimate.us + moved)
                found.append(Option(version, facts, each, estimate, added_memory, moved, streaming))
            tried.append(min(option.price for option in found))
            self.lowest_price = min(self.lowest_price, tried[-1])
            priced.append((tried[-1], number, bool(team.sides)))
            yield from found
        self.finalists[outline] = _finalists(priced)

    def _is_far_behind(self, prices: Sequence[float]) -> bool:
        is_tried = len(prices) >= limits.TRIAL_TEAMS
        return is_tried and min(prices) > limits.FAR_BEHIND * self.lowest_price


def _outline(loop: LoopNode) -> Hashable:
    """Equal for loops that are alike. If others agree in it, they only get a slower mapping."""
    numbers: dict[Var, int] = {}

    def described(arrays: Iterable[Var]) -> Hashable:
        return tuple((numbers.setdefault(x, len(numbers)), x.shape, x.dtype) for x in arrays)

    def dimensions(node: Node) -> Hashable:
        return tuple(repr(x) for x in node.params.values() if isinstance(x, int | tuple))

    nodes = ((n.kind, described((*n.inputs, *n.outputs)), dimensions(n)) for n in loop.operations())
    return *nodes, *((each.control.length, described(each.results)) for each in loop.nest())


def _finalists(priced: Sequence[tuple[float, int, bool]]) -> set[int]:
    """The first, the cheapest with a thread for each problem, and the cheapest of all."""
    of_threads = min((price for price, _, is_team in priced if not is_team), default=math.inf)
    least = min((price for price, _, _ in priced), default=math.inf)
    return {0, *(number for price, number, _ in priced if price in (least, of_threads))}


def _in_all_forms(loop: LoopNode, phased: Phased, gpu: Gpu) -> Iterator[Phased]:
    """A thread's work does not depend on how its team meets the blocks and the lanes."""
    mapping = phased.mapping
    for form in _forms(loop, phased, gpu) or [mapping.team.form]:
        yield replace(phased, mapping=replace(mapping, team=replace(mapping.team, form=form)))


def _forms(loop: LoopNode, phased: Phased, gpu: Gpu) -> list[TeamForm]:
    """A team can use each weight for several problems, if they all take the same steps."""
    work, team, lanes = phased.work, phased.mapping.team, extent_of(phased.mapping.lanes)
    if team.form.tiles:
        return list(tilings(team, work.path.reach / work.steps))
    if not team.sides or not work.common_words or loop.has_while:
        return []
    if team.form.is_grid:
        fewest = ceil_div(lanes, gpu.multiprocessors // team.form.blocks)
        return [replace(team.form, problems=min(fewest, gpu.tuning.grid_problems))]
    filling = gpu.filling_blocks * gpu.small_block
    more = (n for n in gpu.tuning.team_problems if lanes // n * team.threads >= filling)
    return [replace(team.form, problems=n) for n in (1, *more)]
