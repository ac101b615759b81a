"""Bounds NVRTC's time: where a kernel's code would be too long, its threads take fewer points.

A plan that long waits for arithmetic and not for memory, so narrower accesses cost it little. They
do cost many short plans in one launch, which the planner had better spread over several.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxfuse.ir.code_size import code_key, code_size
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div, power_above
from jaxfuse.launch.grid import within_grid
from jaxfuse.launch.schedule import Schedule, Spread


class _Option(NamedTuple):
    schedule: Schedule
    size: int


def within_budget(
    plans: Sequence[Plan], fastest: Sequence[Schedule], gpu: Gpu, shares_launch: bool
) -> list[Schedule]:
    """The `fastest` schedules if their code fits. Otherwise the longest shrink until it does.

    If even the shortest code is too long, that is what they get: the planner should have split it.
    """
    budget = gpu.tuning.code_budget
    if any(plan.loops or plan.team for plan in plans) or kernel_size(plans, fastest) <= budget:
        return list(fastest)
    options = [_options(*pair, gpu, shares_launch) for pair in zip(plans, fastest, strict=True)]
    cap = budget
    while True:
        chosen = [_first_within(cap, each).schedule for each in options]
        if not cap or kernel_size(plans, chosen) <= budget:
            return chosen
        cap //= 2


def kernel_size(plans: Sequence[Plan], schedules: Sequence[Schedule]) -> int:
    """The size of the code of plans without loops, in the unit of `ir/code_size.py`.

    Plans that are alike share their code, if their threads take points alike too.
    """
    pairs = zip(plans, schedules, strict=True)
    distinct = {(code_key(p), _form(s.lanes), _form(s.row)): (p, s) for p, s in pairs}
    return sum(_sized(plan, schedule).size for plan, schedule in distinct.values())


def _form(spread: Spread) -> Hashable:
    is_ragged = spread.extent % spread.width != 0
    return spread.patch, spread.unroll, spread.threads, spread.repeats, is_ragged


def _sized(plan: Plan, schedule: Schedule) -> _Option:
    points = {spread.axes: spread.points for spread in (schedule.lanes, schedule.row)}
    return _Option(schedule, code_size(plan).unrolled(points, streamed=schedule.row.repeats))


def _first_within(cap: int, options: Sequence[_Option]) -> _Option:
    """Or the shortest, if none is."""
    return min(options, key=lambda option: max(option.size, cap))


def _options(plan: Plan, fastest: Schedule, gpu: Gpu, shares_launch: bool) -> list[_Option]:
    """The schedules that a plan can fall back on, from the fastest down."""
    plain = replace(fastest, resident_blocks=0, prefetch_blocks=0)  # these suit full registers
    held = _held_by_more_threads(plain, gpu, shares_launch) if plan.row else ()
    if plan.splits_lanes:  # its row cannot be streamed
        smaller = [*held]
    elif fastest.row.repeats:
        smaller = [*_halved(plain), *held]
    else:  # streaming comes last, as each sweep would compute its values again
        smaller = [*held, *_halved(plain)]
    return [_sized(plan, fastest), *(_sized(plan, within_grid(plan, each)) for each in smaller)]


def _halved(schedule: Schedule) -> Iterator[Schedule]:
    """Half the points each time, down to one: first fewer groups, then narrower ones.

    A row that its threads no longer cover is streamed, and other points go to more blocks.
    """
    lanes, row = schedule.lanes, schedule.row
    while lanes.points * row.points > 1:
        if lanes.unroll > 1:
            lanes = replace(lanes, unroll=lanes.unroll // 2)
        elif row.unroll > 1:
            row = replace(row, unroll=row.unroll // 2)
        elif lanes.outer:
            lanes = replace(lanes, outer=())
        elif lanes.width > 1:
            lanes = _narrower(lanes)
        else:
            row = _narrower(row)
        yield replace(schedule, lanes=lanes, row=row)


def _narrower(spread: Spread) -> Spread:
    """By a divisor, so that no group straddles two of the wider ones: 6 gives 3, and 3 gives 1."""
    width = max(n for n in range(1, spread.width) if spread.width % n == 0)
    return replace(spread, width=width, realigned=spread.realigned and width > 1)


def _held_by_more_threads(schedule: Schedule, gpu: Gpu, shares_launch: bool) -> Iterator[Schedule]:
    """One lane for each thread, and twice the threads for each row, up to a whole block."""
    lanes, row, threads = schedule.lanes, schedule.row, schedule.row.threads
    largest_block = schedule.threads if shares_launch else max(schedule.threads, gpu.row_block)
    while threads <= largest_block:
        points = ceil_div(row.extent, threads * row.blocks)
        if points <= max(row.points, gpu.tuning.batch.points):
            width = math.gcd(row.width, points)
            yield replace(
                schedule,
                lanes=Spread(lanes.runs, threads=max(schedule.threads // threads, 1)),
                row=Spread(row.runs, width, points // width, threads),
            )
        threads = power_above(threads + 1)
