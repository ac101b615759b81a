"""Puts a loop's mapping into words: its team and why it got that, and where its arrays live."""

import math
from collections.abc import Iterable, Iterator

from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import extent_of
from jaxfuse.launch.schedule import Schedule
from jaxfuse.launch.teams import weights_of
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.mapping import Estimate, MappedLoop, Placement, TimeSplit
from jaxfuse.planner.refusal import Bound
from jaxfuse.report.text import counted, tally

TEAMS = {
    Scope.THREAD: "a thread",
    Scope.WARP: "a warp or a part of one",
    Scope.BLOCK: "a block",
    Scope.CLUSTER: "a cluster",
    Scope.GRID: "a grid",
}
_BOUNDS = {
    Bound.LATENCY: "bound by latency",
    Bound.THROUGHPUT: "bound by throughput",
    Bound.SPILLS: "bound by spills",
    Bound.CODE_SIZE: "too much code",
    Bound.LOCAL_MEMORY: "too much memory",
    Bound.SHARED_MEMORY: "too much shared memory",
    Bound.RESIDENCY: "too many blocks",
    Bound.CROSSES_LANES: "not possible",
}
_PLACES = {
    Storage.REGISTERS: "in registers",
    Storage.LOCAL: "in local memory",
    Storage.SHARED: "in shared memory",
    Storage.GLOBAL: "in place in the result",
}
_MOST_ARRAYS = 4  # that are named for one place


def team_words(loop: MappedLoop) -> str:
    team, ranking = loop.mapping.team, loop.ranking
    sides = " x ".join(str(side.threads) for side in team.sides)
    threads = f" ({sides} threads)" if team.sides else ""
    if team.form.tiles:
        tile = " x ".join(str(each.owned) for each in team.form.tiles)
        ghosts = " x ".join(str(each.ghosts) for each in team.form.tiles)
        threads = (
            f" ({sides} threads, in {team.form.blocks} tiles of {tile} with ghosts {ghosts} deep)"
        )
    elif team.form.is_grid:
        threads = f" ({sides} threads, in {team.form.blocks} blocks)"
    lanes = extent_of(loop.mapping.lanes)
    each = "each" if team.form.problems == 1 else f"every {team.form.problems}"
    problems = "the one problem" if lanes == 1 else f"{each} of {lanes:,} problems"
    others = [f"{TEAMS[scope]}: {_time(found)}" for scope, found in ranking.other_teams.items()]
    return "; ".join([
        f"{TEAMS[team.scope]}{threads} for {problems}",
        f"estimated at {_time(ranking.chosen)}, {_BOUNDS[ranking.chosen.bound]}",
        *others,
        *map(_split_words, filter(None, [ranking.split])),
        f"XLA: {ranking.xla_us:,.0f} us",
    ])  # fmt: skip


def _split_words(split: TimeSplit) -> str:
    chunks = f"{split.steps:,} steps that are split into chunks of {split.chunk:,}"
    return f"one pass over {chunks}; in one piece: {split.whole_us:,.0f} us"


def _time(estimate: Estimate) -> str:
    return _BOUNDS[estimate.bound] if math.isinf(estimate.us) else f"{estimate.us:,.0f} us"


def storage_words(loop: MappedLoop, plan: Plan, schedule: Schedule) -> str:
    """Shapes are those of one problem. A phase in registers is like any other value."""
    mapping = loop.mapping
    state = {carry.current: mapping.state[carry.current] for carry in loop.all_carries()}
    phrases = [*_grouped("state", state.items())]
    phrases += _grouped(
        "temporaries", (x for x in mapping.phases.items() if x[1].storage is Storage.LOCAL)
    )
    placed = {**state, **mapping.phases}
    if published := [_type_of(*pair) for pair in placed.items() if pair[0] in mapping.published]:
        phrases.append(
            f"{tally(published, _MOST_ARRAYS)} in shared memory, for other threads to read"
        )
    if plan.team and (weights := sum(map(len, weights_of(plan)))):
        stashed = len(schedule.stashed)
        rest = f", and for want of room {stashed} in shared memory" if stashed else ""
        phrases.append(f"{counted(weights - stashed, 'weight')} of each thread in registers{rest}")
    return "; ".join(phrases)


def _grouped(what: str, arrays: Iterable[tuple[Var, Placement]]) -> Iterator[str]:
    by_place: dict[Storage, list[str]] = {}
    for var, placement in arrays:
        by_place.setdefault(placement.storage, []).append(_type_of(var, placement))
    for storage, types in by_place.items():
        yield f"{what} {tally(types, _MOST_ARRAYS)} {_PLACES[storage]}"


def _type_of(var: Var, placement: Placement) -> str:
    return f"{var.dtype.name}[{','.join(map(str, placement.own(var.shape)))}]"
