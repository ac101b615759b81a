"""The time of a loop whose problems each have a team, in microseconds.

A step of a team is a chain of waits: for shuffles, barriers and its own last instruction. The teams
on one multiprocessor fill each other's waits, until its schedulers or its one path to shared memory
and the L1 cache are busy all the time.
"""

import math

from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.residency import Residency
from jaxfuse.ir.values import extent_of
from jaxfuse.planner.mapping.mapping import Estimate
from jaxfuse.planner.mapping.phases import Phased
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.mapping.tiles import period_of
from jaxfuse.planner.mapping.work import ThreadWork
from jaxfuse.planner.refusal import Bound


def residency_of(phased: Phased, gpu: Gpu) -> Residency:
    work, team = phased.work, phased.mapping.team
    return Residency(
        gpu,
        team.form,
        extent_of(phased.mapping.lanes),
        team.threads,
        state=work.registers.total() - work.invariant_words + work.phase_words,
        streamed=math.ceil(work.streamed / work.steps),
        common_weights=work.common_words,
        own_weights=work.invariant_words - work.common_words,
        published_bytes=work.published_bytes + WORD * work.near_words * _block(team),
    )


def may_gain_by_inner_loops(unrolled: Phased, gpu: Gpu) -> bool:
    """They load their operands on every step, so they only help where something does not fit."""
    if unrolled.mapping.team.form.tiles:  # whose threads find their neighbours slot by slot
        return unrolled.work.code_size > gpu.tuning.loop_code_budget
    is_long = unrolled.work.code_size > gpu.tuning.loop_code_budget / 2
    return is_long or unrolled.obstacle is not None or residency_of(unrolled, gpu).spilled > 0


def team_time(phased: Phased, gpu: Gpu) -> Estimate:
    work, team, fit = phased.work, phased.mapping.team, residency_of(phased, gpu)
    if fit.form.is_grid and (fit.blocks > gpu.multiprocessors or _lacks_tiling(team)):
        return Estimate(math.inf, Bound.RESIDENCY)
    published = work.most_published_bytes + WORD * work.most_near_words * fit.block
    mirrored = gpu.mirrored_bytes if fit.form.is_grid and not fit.form.tiles else 0
    if fit.fewest_teams * fit.form.problems * published + mirrored > gpu.shared_bytes:
        return Estimate(math.inf, Bound.SHARED_MEMORY)
    waves, warps = ceil_div(fit.busiest, fit.resident_blocks), fit.busiest * fit.block // WARP
    issue = _issue_us(work, fit) * ceil_div(warps, gpu.warp_schedulers)
    times = {
        Bound.LATENCY: waves * _latency(work, fit),
        Bound.THROUGHPUT: _overlapped(issue, _memory_us(work, fit) * warps, gpu),
        Bound.SPILLS: waves * _spills(work, fit),
    }
    us = _overlapped(times[Bound.LATENCY], times[Bound.THROUGHPUT], gpu) + times[Bound.SPILLS]
    wasted = work.wasted_words * WORD * fit.problems * fit.threads / WARP
    us += gpu.memory_us(wasted) + _between_blocks(phased, fit)
    return Estimate(us, max(times, key=times.__getitem__))


def _lacks_tiling(team: Team) -> bool:
    """A stencil's team starts as one tile with no ghosts, and stays so if no tiling fits."""
    return bool(team.form.tiles) and not any(tile.ghosts for tile in team.form.tiles)


def _block(team: Team) -> int:
    return team.form.threads_in_block(team.threads)


def _between_blocks(phased: Phased, fit: Residency) -> float:
    """What the blocks of a grid send each other, and the refreshes of their ghosts."""
    work, team, gpu = phased.work, phased.mapping.team, fit.gpu
    if not team.form.is_grid:
        return 0
    us = gpu.launch_us + fit.problems * work.crossing_bytes / gpu.l2_bytes_per_us
    if team.form.tiles and work.path.reach:
        ghosts = fit.block - math.prod(tile.owned for tile in team.form.tiles)
        moved = 2 * WORD * fit.state * ghosts * fit.blocks / gpu.l2_bytes_per_us
        refreshes = work.steps / period_of(team, work.path.reach / work.steps)
        us += refreshes * (gpu.grid_exchange_us + moved)
    return us


def _overlapped(a: float, b: float, gpu: Gpu) -> float:
    return max(a, b) + gpu.overlap * min(a, b)


def _latency(work: ThreadWork, fit: Residency) -> float:
    """Of one wave."""
    gpu, instructions = fit.gpu, _instructions(work, fit)
    us = work.path.us(gpu, fit.form.scope(fit.threads))
    us += work.accesses * gpu.inner_access_us
    if instructions / work.steps > gpu.cached_instructions:
        us += instructions * gpu.team_fetch_us
    wait = work.steps * gpu.stream_us if work.streamed else 0
    return max(us, wait / min(fit.steps_ahead, gpu.tuning.unroll)) if fit.steps_ahead else us + wait


def _instructions(work: ThreadWork, fit: Residency) -> float:
    reloads = (sum(fit.stashed) / VECTOR_WORDS + fit.spilled) * work.steps
    return work.common_instructions + work.own_instructions * fit.form.problems + reloads


def _issue_us(work: ThreadWork, fit: Residency) -> float:
    """Of one warp."""
    doubles = fit.gpu.double_cycles * work.doubles * fit.form.problems
    return (_instructions(work, fit) + doubles) * fit.gpu.cycle_us


def _memory_us(work: ThreadWork, fit: Residency) -> float:
    """For which one warp keeps the path to shared memory and the L1 cache busy."""
    gpu, stashed = fit.gpu, fit.stashed
    own = work.shuffles + gpu.shared_word_cycles * work.shared_words
    own += gpu.cache_line_cycles * work.cache_cycles
    reloads = stashed.common * (gpu.shared_word_cycles if fit.threads < WARP else 1) + stashed.own
    return (own * fit.form.problems + reloads * work.steps) * gpu.cycle_us


def _spills(work: ThreadWork, fit: Residency) -> float:
    """Of one wave. Local memory has what the shared memory leaves of the L1 cache."""
    gpu, threads = fit.gpu, fit.resident_blocks * fit.block
    from_l1, from_l2 = gpu.spill_us
    local = fit.spilled * WORD + work.local_bytes * fit.form.problems
    room = gpu.l1_bytes - fit.resident_blocks * (fit.team_bytes + fit.stash_bytes)
    if threads * local <= min(room, gpu.cached_local_bytes):
        return fit.spilled * work.steps * max(from_l1, threads / WARP * gpu.cycle_us)
    traffic = fit.spilled * WORD * work.steps + work.local_traffic * fit.form.problems
    busy = min(ceil_div(fit.blocks, fit.resident_blocks), gpu.multiprocessors)
    return max(traffic / WORD * from_l2, gpu.memory_us(traffic * threads * busy))
