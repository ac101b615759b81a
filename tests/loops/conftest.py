import math

import pytest

from jaxfuse.planner import loops
from jaxfuse.planner.mapping import candidates, search, team_sizes


@pytest.fixture
def with_team(monkeypatch):
    """Gives each loop a team of this grid, in the first mapping that passes a test."""

    def install(major, minor, blocks, is_wanted=lambda option: True):
        def teams_for(loop, facts, lanes, extents, gpu):
            problem = team_sizes.problem_of(loop, facts, lanes, extents)
            return [team_sizes._team(problem, major, minor, blocks)]

        def choose(options, _):
            possible = (o for o in options if o.estimate.us < math.inf)
            return next(o for o in possible if o.phased.mapping.team.sides and is_wanted(o))

        monkeypatch.setattr(candidates, "teams_for", teams_for)
        monkeypatch.setattr(search, "may_gain_by_inner_loops", lambda *_: True)
        monkeypatch.setattr(loops, "choose", choose)

    return install
