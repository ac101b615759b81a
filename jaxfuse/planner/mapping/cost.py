"""The time of a loop's kernel in microseconds. `xla_cost` has what it is weighed against.

A kernel loses when few threads get all the work, when it repeats work in many, or when what it
keeps outgrows the registers.
"""

import math

from jaxfuse.ir.gpu import LOCAL_BYTES, WARP, WORD, Gpu
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import bytes_of
from jaxfuse.planner.mapping.mapping import Estimate
from jaxfuse.planner.mapping.phases import Phased
from jaxfuse.planner.mapping.team_cost import team_time
from jaxfuse.planner.mapping.work import ThreadWork
from jaxfuse.planner.refusal import Bound

_FURTHER_PROBLEM = 0.65  # of a team's code, as its problems share the weights' loads


def kernel_time(loop: LoopNode, phased: Phased, gpu: Gpu) -> Estimate:
    work, mapping = phased.work, phased.mapping
    if phased.obstacle:
        return Estimate(math.inf, phased.obstacle)
    further = _FURTHER_PROBLEM * (mapping.team.form.problems - 1)
    if work.code_size * (1 + further) > _code_budget(loop, gpu):
        return Estimate(math.inf, Bound.CODE_SIZE)
    threads = extent_of(mapping.lanes) * mapping.team.threads
    if work.local_bytes > LOCAL_BYTES and threads * work.local_bytes > _most_scratch(phased):
        return Estimate(math.inf, Bound.LOCAL_MEMORY)
    if mapping.team.sides:
        return team_time(phased, gpu)
    times = {
        Bound.LATENCY: _latency(work, gpu),
        Bound.THROUGHPUT: _throughput(work, threads, _lanes_of_thread(loop, phased, gpu), gpu),
        Bound.SPILLS: _spills(work, threads, gpu),
    }
    us = max(times[Bound.LATENCY], times[Bound.THROUGHPUT]) + times[Bound.SPILLS]
    return Estimate(us, max(times, key=times.__getitem__))


def _code_budget(loop: LoopNode, gpu: Gpu) -> int:
    """XLA too takes long over a large nest, and NVRTC is quicker where loops cut up the code."""
    tuning, loops = gpu.tuning, sum(1 for _ in loop.nest())
    earned = tuning.code_per_node * loop.operation_count
    return max(tuning.loop_code_budget, min(earned, tuning.loop_code_budget * min(loops, 3)))


def _most_scratch(phased: Phased) -> float:
    """XLA too holds the carries and what inner scans stack, but it fuses other phases away."""
    mapping = phased.mapping
    stacked = {var: x for var, x in mapping.phases.items() if isinstance(var.node, LoopNode)}
    held = (var for var, x in {**mapping.state, **stacked}.items() if x.storage is Storage.LOCAL)
    rewritten = (var for var, x in mapping.state.items() if x.updates is None)  # are there twice
    return 1.1 * bytes_of(held) + bytes_of(rewritten) + limits.SPARE_SCRATCH


def _latency(work: ThreadWork, gpu: Gpu) -> float:
    """The time of one thread, were it alone."""
    each = gpu.instruction_us + gpu.fetch_us * (work.code_size > gpu.cached_instructions)
    access = gpu.spill_us[1] if work.local_bytes > LOCAL_BYTES else each  # scratch: the L2 cache
    return work.instructions * each + work.accesses * access + work.path.misses * gpu.lookup_us


def _lanes_of_thread(loop: LoopNode, phased: Phased, gpu: Gpu) -> int:
    """As many as the launch will give it, so that they share work."""
    work, mapping = phased.work, phased.mapping
    if not loop.control.predicate or work.local_bytes or mapping.may_diverge(loop):
        return 1
    state = sum(placement.held for placement in mapping.state.values())
    common, own = work.common_instructions / work.steps, work.own_instructions / work.steps
    return gpu.sharing_lanes(extent_of(mapping.lanes), state, common, own)


def _throughput(work: ThreadWork, threads: int, sharing_lanes: int, gpu: Gpu) -> float:
    instructions = work.instructions - work.common_instructions * (1 - 1 / sharing_lanes)
    strided = gpu.cache_line_cycles * work.strided_lines
    # A multiprocessor serves one access of a warp a cycle, and one cache line of it.
    slots = gpu.warp_schedulers * (work.accesses + WARP * work.scattered + strided)
    is_cached = work.local_bytes <= LOCAL_BYTES and _stays_cached(work.local_bytes, threads, gpu)
    misses = 0 if is_cached else work.local_traffic
    return gpu.compute_us(threads * (instructions + slots)) + gpu.memory_us(threads * misses)


def _spills(work: ThreadWork, threads: int, gpu: Gpu) -> float:
    """What it costs that registers hold neither all the state nor the loads of the next step."""
    state = work.registers.total()
    spilled = max(state - gpu.tuning.state_registers, 0)
    from_l1, from_l2 = gpu.spill_us
    if spilled <= work.invariant_words:  # nothing is stored, so no reload waits for a store
        from_l1 = gpu.instruction_us
    reload = from_l1 if _stays_cached(spilled * WORD, threads, gpu) else from_l2
    each = max(reload, gpu.memory_us(threads * WORD))
    us, left = 0.0, spilled
    for steps, words in sorted(work.registers.items()):  # what outer loops keep goes first
        us, left = us + min(words, left) * steps * each, max(left - words, 0)
    if not gpu.can_load_ahead(work.streamed / work.steps, state):
        us += work.streamed * max(from_l2, gpu.tuning.spills_per_load * each if spilled else 0)
    return us


def _stays_cached(thread_bytes: float, threads: int, gpu: Gpu) -> bool:
    resident = min(threads / gpu.multiprocessors, gpu.resident_threads)
    return resident * thread_bytes <= gpu.cached_local_bytes


def streaming_time(loop: LoopNode, gpu: Gpu) -> float:
    return gpu.memory_us(bytes_of({*loop.xs.values(), *(y.whole for y in loop.ys)}))
