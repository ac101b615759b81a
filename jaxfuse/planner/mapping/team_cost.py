"""The time of a loop whose problems each have a team, in microseconds.

A step of a team is a chain of waits: for shuffles, barriers and its own last instruction. The teams
on one multiprocessor fill each other's waits, until its schedulers or its one path to shared memory
and the L1 cache are busy all the time.
"""

import math

from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import extent_of
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.residency import Residency
from jaxfuse.planner.mapping.phases import Phased
from jaxfuse.planner.mapping.work import ThreadWork
from jaxfuse.planner.refusal import Bound, Estimate

# These were fitted to the times of some hundreds of mappings.
_OVERLAP = 0.75  # of the lesser of two bounds, the part that still adds to the greater
_SHARED_WORD = 0.4  # cycles, for a word that all threads of a warp read, mostly as a broadcast
_CACHE_LINE = 1.5  # cycles, for each that a warp's access touches
_DOUBLE = 3.0  # cycles that an instruction on float64 takes on top, with the conversions around it
_INNER_ACCESS_US = 0.02  # that an inner loop waits for a load, which it cannot issue ahead
_STREAM_US = 0.45  # that an unrolled iteration waits for its `xs`
_FETCH_US = 1e-3  # for each instruction of a step that outgrows the instruction cache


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
        published_bytes=work.published_bytes,
    )


def may_gain_by_inner_loops(unrolled: Phased, gpu: Gpu) -> bool:
    """They load their operands on every step, so they only help where something does not fit."""
    is_long = unrolled.work.code_size > gpu.tuning.loop_code_budget / 2
    return is_long or unrolled.obstacle is not None or residency_of(unrolled, gpu).spilled > 0


def team_time(phased: Phased, gpu: Gpu) -> Estimate:
    work, fit = phased.work, residency_of(phased, gpu)
    # A stencil's array may be published in two ways, and teams that share a block are padded.
    is_known = fit.teams_in_block == 1 and not phased.mapping.team.is_blocked
    if fit.team_bytes * (1.1 if is_known else 2) > gpu.shared_bytes:
        return Estimate(math.inf, Bound.SHARED_MEMORY)
    blocks = fit.busiest
    waves, warps = ceil_div(blocks, fit.resident_blocks), blocks * fit.block // WARP
    issue = _issue_us(work, fit) * ceil_div(warps, gpu.warp_schedulers)
    times = {
        Bound.LATENCY: waves * _latency(work, phased.mapping.team.scope, fit),
        Bound.THROUGHPUT: _overlapped(issue, _memory_us(work, fit) * warps),
        Bound.SPILLS: waves * _spills(work, fit),
    }
    us = _overlapped(times[Bound.LATENCY], times[Bound.THROUGHPUT]) + times[Bound.SPILLS]
    us += gpu.memory_us(
        work.wasted_words * WORD * fit.blocks * fit.block / WARP * fit.form.problems
    )
    return Estimate(us, max(times, key=times.__getitem__))


def _overlapped(a: float, b: float) -> float:
    return max(a, b) + _OVERLAP * min(a, b)


def _latency(work: ThreadWork, scope: Scope, fit: Residency) -> float:
    gpu, path = fit.gpu, work.path
    waits = path.shuffles * gpu.shuffle_us + path.barriers * gpu.publish_us[scope - Scope.WARP]
    # An inner loop waits for the loads of each of its iterations.
    loads = path.misses * gpu.lookup_us + work.accesses * _INNER_ACCESS_US
    us = path.instructions * gpu.dependent_us + waits + loads
    if (instructions := _instructions(work, fit)) / work.steps > gpu.cached_instructions:
        us += instructions * _FETCH_US
    if not work.streamed:
        return us
    wait = work.steps * _STREAM_US
    return max(us, wait / min(fit.steps_ahead, gpu.tuning.unroll)) if fit.steps_ahead else us + wait


def _instructions(work: ThreadWork, fit: Residency) -> float:
    reloads = (sum(fit.stashed) / VECTOR_WORDS + fit.spilled) * work.steps
    return work.shared + (work.instructions - work.shared) * fit.form.problems + reloads


def _issue_us(work: ThreadWork, fit: Residency) -> float:
    """Of one warp."""
    doubles = _DOUBLE * work.doubles * fit.form.problems
    return (_instructions(work, fit) + doubles) * fit.gpu.cycle_us


def _memory_us(work: ThreadWork, fit: Residency) -> float:
    """For which one warp keeps the path to shared memory and the L1 cache busy."""
    own = work.shuffles + _SHARED_WORD * work.shared_words
    own += _CACHE_LINE * work.cache_cycles
    common, private = fit.stashed
    reloads = common * (_SHARED_WORD if fit.threads < WARP else 1) + private
    return (own * fit.form.problems + reloads * work.steps) * fit.gpu.cycle_us


def _spills(work: ThreadWork, fit: Residency) -> float:
    """Of one wave. Local memory has what the shared memory leaves of the L1 cache."""
    gpu, threads = fit.gpu, fit.resident_blocks * fit.block
    local = fit.spilled * WORD + work.local_bytes * fit.form.problems
    room = gpu.l1_bytes - fit.resident_blocks * (fit.team_bytes + fit.stash_bytes)
    traffic = fit.spilled * WORD * work.steps + work.local_traffic * fit.form.problems
    if threads * local <= min(room, gpu.cached_local_bytes):
        return fit.spilled * work.steps * max(gpu.spill_us[0], threads / WARP * gpu.cycle_us)
    busy = min(ceil_div(fit.blocks, fit.resident_blocks), gpu.multiprocessors)
    return max(traffic / WORD * gpu.spill_us[1], gpu.memory_us(traffic * threads * busy))
