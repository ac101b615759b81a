"""Works out the candidates of each version of a loop, and estimates their times."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.mapping.candidates import candidates
from jaxfuse.planner.mapping.cost import kernel_time, moved_time, streaming_time
from jaxfuse.planner.mapping.mapping import faults_in
from jaxfuse.planner.mapping.phases import Phased, cut_into_phases
from jaxfuse.planner.mapping.rank import Option
from jaxfuse.planner.mapping.team_cost import may_gain_by_inner_loops
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.mapping.tiles import tilings
from jaxfuse.planner.rewrite.rewriter import Version


class Search:
    """Lists the options of a loop's versions. Few teams are tried for one that is far behind."""

    def __init__(self, gpu: Gpu, xla_us: float = math.inf, teams: Sequence[Team] = ()) -> None:
        self.teams = teams  # the only ones to try, if any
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
        settled: set[Team] = set()
        prices: dict[Hashable, list[float]] = {}  # by the lanes, and for grids apart
        for mapping in candidates(loop, facts, gpu, self.teams):
            if mapping.team.sides and not has_teams:
                continue
            tried = (
                prices.setdefault((mapping.lanes, mapping.team.form.is_grid), [])
                if mapping.team.sides
                else []
            )
            if mapping.team in settled or self._is_far_behind(tried):
                continue
            self.visits += loop.operation_count
            phased = cut_into_phases(loop, facts, mapping, self.gpu)
            verifier.check("cut_into_phases", faults_in(loop, phased.mapping))
            if mapping.team.sides and not may_gain_by_inner_loops(phased, gpu):
                settled.add(mapping.team)
            found = []
            for each in _in_all_forms(loop, phased, gpu):
                estimate = kernel_time(loop, each, gpu)
                estimate = replace(estimate, us=estimate.us + moved)
                found.append(Option(version, facts, each, estimate, added_memory, moved, streaming))
            tried.append(min(option.price for option in found))
            self.lowest_price = min(self.lowest_price, tried[-1])
            yield from found

    def _is_far_behind(self, prices: Sequence[float]) -> bool:
        is_tried = len(prices) >= limits.TRIAL_TEAMS
        return is_tried and min(prices) > limits.FAR_BEHIND * self.lowest_price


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
    has_while = any(each.control.predicate for each in loop.nest())
    if not team.sides or not work.common_words or has_while:
        return []
    if team.form.is_grid:
        fewest = ceil_div(lanes, gpu.multiprocessors // team.form.blocks)
        return [replace(team.form, problems=min(fewest, gpu.tuning.grid_problems))]
    filling = gpu.filling_blocks * gpu.small_block
    more = (n for n in gpu.tuning.team_problems if lanes // n * team.threads >= filling)
    return [replace(team.form, problems=n) for n in (1, *more)]
