import math
from dataclasses import replace

import pytest

from jaxfuse.planner import limits, loops
from jaxfuse.planner.mapping import candidates, rank, search, team_sizes


@pytest.fixture
def with_team(monkeypatch):
    """Gives each loop a team with these sides, in the first mapping that passes a test."""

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


@pytest.fixture
def with_grid(monkeypatch):
    """Gives each loop the best of its grids of so many blocks, however small its problems are."""

    def install(blocks=6, has_tiles=None):
        grids = team_sizes._grids

        def small_grids(problem, problems, gpu):
            large = replace(problem, points=max(problem.points, 1 << 20))
            return grids(large, 1, replace(gpu, multiprocessors=blocks))

        def choose(options, xla_us):
            forms = [(option, option.phased.mapping.team.form) for option in options]
            wanted = [o for o, x in forms if x.is_grid and has_tiles in (None, bool(x.tiles))]
            possible = [option for option in wanted if option.estimate.us < math.inf]
            return rank.choose(possible or options, math.inf if possible else xla_us)

        monkeypatch.setattr(team_sizes, "_grids", small_grids)
        monkeypatch.setattr(limits, "FIELD_SIDE", 10)
        monkeypatch.setattr(loops, "choose", choose)

    return install
