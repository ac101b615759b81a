"""The time of a loop in microseconds: as a kernel, and as XLA runs it.

XLA pays for launches and for state in memory on every step, but it spreads each step over the
whole GPU and gives products to the tensor cores. A kernel loses when few threads get all the work,
when it repeats work in many, or when what it keeps outgrows the registers. XLA's rates are at the
low end of what was measured, so a close call goes to XLA.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxfuse.ir.gpu import WARP, WORD, Gpu
from jaxfuse.ir.plan import WHILE_STEPS, extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.phases import Phased
from jaxfuse.planner.mapping.work import ThreadWork
from jaxfuse.planner.refusal import Bound
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.rules.reductions import terms_of


@dataclass(frozen=True)
class Estimate:
    us: float  # infinite past a limit
    bound: Bound


def kernel_time(phased: Phased, gpu: Gpu) -> Estimate:
    work, mapping = phased.work, phased.mapping
    if phased.obstacle:
        return Estimate(math.inf, phased.obstacle)
    if work.code_size > gpu.tuning.loop_code_budget:
        return Estimate(math.inf, Bound.CODE_SIZE)
    if work.local_bytes > limits.LOCAL_BYTES:
        return Estimate(math.inf, Bound.LOCAL_MEMORY)
    threads = extent_of(mapping.lanes) * mapping.team.threads
    times = {
        Bound.LATENCY: _latency(work, gpu),
        Bound.THROUGHPUT: _throughput(work, threads, gpu),
        Bound.SPILLS: _spills(work, threads, gpu),
    }
    us = max(times[Bound.LATENCY], times[Bound.THROUGHPUT]) + times[Bound.SPILLS]
    return Estimate(us, max(times, key=times.__getitem__))


def _latency(work: ThreadWork, gpu: Gpu) -> float:
    """The time of one thread, were it alone."""
    each = gpu.instruction_us + gpu.fetch_us * (work.code_size > gpu.cached_instructions)
    return (work.instructions + work.accesses) * each + work.exchanges * gpu.shuffle_us


def _throughput(work: ThreadWork, threads: int, gpu: Gpu) -> float:
    # A multiprocessor serves one access of a warp a cycle, and one cache line of it.
    slots = gpu.warp_schedulers * (work.accesses + work.exchanges + WARP * work.scattered)
    misses = 0 if _stays_cached(work.local_bytes, threads, gpu) else work.local_traffic
    return gpu.compute_us(threads * (work.instructions + slots)) + gpu.memory_us(threads * misses)


def _spills(work: ThreadWork, threads: int, gpu: Gpu) -> float:
    """What it costs that registers hold neither all the state nor the loads of the next step."""
    state = work.register_bytes / WORD
    spilled = max(state - gpu.tuning.state_registers, 0)
    from_l1, from_l2 = gpu.spill_us
    if spilled <= work.invariant_bytes / WORD:  # nothing is stored, so no reload waits for a store
        from_l1 = gpu.instruction_us
    reload = from_l1 if _stays_cached(spilled * WORD, threads, gpu) else from_l2
    each = max(reload, gpu.memory_us(threads * WORD))
    us = spilled * work.steps * each
    if not gpu.can_load_ahead(work.streamed / work.steps, state):
        us += work.streamed * max(from_l2, gpu.tuning.spills_per_load * each if spilled else 0)
    return us


def _stays_cached(thread_bytes: float, threads: int, gpu: Gpu) -> bool:
    """Local memory shares the L1 cache with all that is streamed through it."""
    resident = min(threads / gpu.multiprocessors, gpu.resident_threads)
    return resident * thread_bytes <= gpu.l1_bytes / 2


def sunk_time(nodes: Sequence[Node], gpu: Gpu) -> float:
    """Each reduction that has left a loop takes a launch, and its terms a way through memory."""
    reductions = (node for node in nodes if terms_of(node))
    us = sum(gpu.launch_us + gpu.memory_us(2 * _bytes(node.inputs)) for node in reductions)
    # For a recheck the host reads a predicate, as it does for a step of a while loop.
    return us + gpu.xla_step_us * sum(node.kind == kinds.RECHECK for node in nodes)


def xla_time(loop: LoopNode, facts: Facts, gpu: Gpu) -> float:
    rewritten = [carry.current for carry in loop.carries if carry not in facts.slices]
    step = gpu.xla_step_us + gpu.memory_us(2 * _bytes(rewritten))
    for node in loop.body:
        if isinstance(node, LoopNode):
            step += xla_time(node, facts, gpu)
        elif terms_of(node):  # which is a kernel of its own
            step += gpu.launch_us + gpu.memory_us(_bytes((*node.inputs, node.output)))
        else:
            step += gpu.compute_us(node.output.size * RULES[node.kind].cost(node))
    return (loop.control.length or WHILE_STEPS) * step


def _bytes(arrays: Iterable[Var]) -> int:
    return sum(var.nbytes for var in arrays)
