"""Schedules for loops with teams. The planner has chosen the team, and each point is one thread."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from jaxfuse.ir.affine import Step
from jaxfuse.ir.gpu import WARP, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.plan import Plan, TeamForm
from jaxfuse.ir.powers import power_below
from jaxfuse.ir.residency import Residency
from jaxfuse.ir.values import (
    Apply,
    Const,
    Index,
    Load,
    Published,
    Reduce,
    SharedBuffer,
    Value,
    extent_of,
    innermost_step,
    steps_in,
)
from jaxfuse.launch.halos import LONGEST_PERIOD, halos_of
from jaxfuse.launch.loops import branch_size
from jaxfuse.launch.schedule import Run, Schedule, Spread
from jaxfuse.launch.unrolling import unrolled_loops, unrolled_size


def schedule_team(plan: Plan, form: TeamForm, runs: tuple[Run, ...], gpu: Gpu) -> Schedule:
    common, own = weights_of(plan)
    halos, mirrored = halos_of(plan), _mirrored(plan, form, gpu)
    carries = (carry for loop in plan.loops if not loop.reduces for carry in loop.carries)
    fit = Residency(
        gpu,
        form if runs else replace(form, problems=1),
        extent_of(plan.lanes),
        extent_of(plan.row),
        state=_words(carries),
        streamed=_streamed_words(plan),
        common_weights=_words(common),
        own_weights=_words(own),
        published_bytes=_published_bytes(plan, form, mirrored),
    )
    unrolled = unrolled_loops(plan, gpu).difference(loop.step for loop in halos.stale)
    steps = _unrolled_steps(plan, fit, unrolled_size(plan, unrolled))
    steps = max(n for n in range(1, min(steps, halos.period) + 1) if _suits(n, halos.period, steps))
    stashed = {*_first(fit.stashed.common, common), *_first(fit.stashed.own, own)}
    return Schedule(
        Spread(runs, fit.form.problems, threads=fit.teams_in_block),
        team_row(plan, form),
        paired=fit.threads < WARP and fit.stashed.common > 0 and not plan.teams_part,
        cluster=1 if form.is_grid else form.blocks,
        steps=steps,
        unrolled=unrolled,
        loads_ahead=fit.steps_ahead > 0,
        # All warps of a grid may ask for one cache line, and the L2 cache would answer each.
        prefetch_iterations=0 if form.is_grid else gpu.tuning.prefetch_iterations,
        # A thread can skip only what none of its problems needs.
        branches=branch_size(plan, steps, gpu) if fit.form.problems == 1 else 0,
        stashed=tuple(n for n, value in enumerate(plan.values) if value in stashed),
        mirrored=tuple(map(plan.shared_buffers.index, mirrored)),
        resident_blocks=1,
    )


def team_row(plan: Plan, form: TeamForm) -> Spread:
    runs = tuple((axis,) for axis in plan.row)
    return Spread(runs, threads=form.threads_in_block(extent_of(plan.row)), blocks=form.blocks)


def _suits(steps: int, period: int, wanted: int) -> bool:
    """Ghosts are refreshed between unrolled iterations, so those must not waste their margin.

    Ghosts that last 6 steps suit iterations of 3, and with 4 a third of them would go unused.
    """
    return steps == wanted if period == LONGEST_PERIOD else 4 * (period % steps) < period


def _mirrored(plan: Plan, form: TeamForm, gpu: Gpu) -> list[SharedBuffer]:
    """The small arrays of a grid of which a block would otherwise load more than it would copy."""
    if not form.is_grid or form.tiles:
        return []
    reads: Counter[SharedBuffer] = Counter()
    for load in plan.loads:
        if isinstance(load.after, Published):
            reads[load.after.buffer] += plan.repeats(load.axes - load.after.axes)
    block, room = form.threads_in_block(extent_of(plan.row)), gpu.mirrored_bytes
    chosen = []
    for buffer, count in reads.most_common():
        if buffer.size <= count * block and form.problems * buffer.nbytes <= room:
            chosen.append(buffer)
            room -= form.problems * buffer.nbytes
    return chosen


def _published_bytes(plan: Plan, form: TeamForm, mirrored: Iterable[SharedBuffer]) -> int:
    """Of shared memory, for one problem."""
    threads = form.threads_in_block(extent_of(plan.row))
    near = {load.buffer for load in halos_of(plan).near}
    whole = mirrored if form.is_grid else plan.shared_buffers
    totals = (x for x in plan.reductions if plan.spans_warps(x))
    warps = (threads if form.is_grid else extent_of(plan.row)) // WARP
    return (
        sum(buffer.nbytes for buffer in whole)
        + sum(threads * buffer.dtype.itemsize for buffer in near)
        + sum(warps * plan.totals_in_warp(x) * x.dtype.itemsize + WIDEST_ACCESS for x in totals)
    )


def weights_of(plan: Plan) -> tuple[list[Value], list[Value]]:
    """Those that all problems have alike, and the others. The least often used come first."""
    depths: dict[Value, int] = {}
    for value in plan.values:
        if isinstance(value, Apply) and (depth := len(steps_in(value.axes))):
            for argument in value.arguments:
                if not steps_in(argument.axes) and not isinstance(argument, Const | Index):
                    depths[argument] = max(depths.get(argument, 0), depth)
    weights = sorted(depths, key=depths.__getitem__)
    common = [value for value in weights if value.axes.isdisjoint(plan.lanes)]
    return common, [value for value in weights if not value.axes.isdisjoint(plan.lanes)]


def _first(words: int, weights: list[Value]) -> list[Value]:
    """A stash holds one dtype, that of most weights."""
    dtypes = [value.dtype for value in weights if value.dtype.itemsize >= WORD]
    if not words or not dtypes:
        return []
    dtype = max(dict.fromkeys(dtypes), key=dtypes.count)
    return [value for value in weights if value.dtype == dtype][: words * WORD // dtype.itemsize]


def _words(values: Iterable[Value]) -> int:
    return sum(max(value.dtype.itemsize // WORD, 1) for value in values)


def _streamed_words(plan: Plan) -> int:
    """What a thread loads for one step of the innermost scans."""
    loops = [loop for loop in plan.loops if not (loop.is_phase or loop.reduces)]
    leaves: set[Step | None] = {loop.step for loop in loops if not loop.condition}
    leaves -= {loop.step.parent for loop in loops}
    loads = (x for x in plan.accesses if isinstance(x, Load) and innermost_step(x.axes) in leaves)
    return _words(loads)


def _unrolled_steps(plan: Plan, fit: Residency, code_size: int) -> int:
    """Steps that publish to alternate arrays need no second barrier, and loads can run ahead."""
    tuning, problems = fit.gpu.tuning, fit.form.problems
    if any((loop.is_phase and loop.step.extent > 1) or loop.reduces for loop in plan.loops):
        wanted = float(tuning.unroll)  # iterations of those inner loops, which are short
    else:
        stepping = sum(value.cost for value in plan.values if steps_in(value.axes))
        by_instructions = tuning.team_instructions / max(stepping * problems, 1)
        wanted = min(tuning.team_unroll, by_instructions, max(fit.steps_ahead, 1))
        if fit.form.is_grid:  # whose second barrier costs the most, and whose copies may be large
            far = {x.buffer for x in plan.loads if x.after and x not in halos_of(plan).near}
            is_large = sum(buffer.nbytes for buffer in far) > fit.gpu.mirrored_bytes
            wanted = 2 if is_large else max(wanted, 2)
    outer = {loop.step.parent for loop in plan.loops}
    exchanges = (x for x in plan.values if isinstance(x, Published | Reduce))
    if any(innermost_step(x.axes) not in outer for x in exchanges):
        wanted = min(wanted, fit.published_steps)
    return power_below(min(wanted, tuning.code_budget / (code_size * problems)))
