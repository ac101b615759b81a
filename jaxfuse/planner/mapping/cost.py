"""The time of a loop in microseconds: as a kernel, and as XLA runs it.

XLA pays for launches and for state in memory on every step, but it spreads each step over the
whole GPU and gives products to the tensor cores. A kernel loses when few threads get all the work,
when it repeats work in many, or when what it keeps outgrows the registers. XLA's rates are at the
low end of what was measured, so a close call goes to XLA.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from jaxfuse.ir.gpu import WARP, WORD, Gpu
from jaxfuse.ir.plan import WHILE_STEPS, extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.phases import Phased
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
    waits = work.accesses + work.scattered + work.exchanges
    latency = work.instructions * gpu.instruction_us + waits * gpu.cache_hit_us
    # A multiprocessor serves one access of a warp a cycle, and one cache line of it.
    slots = gpu.warp_schedulers * (work.accesses + work.exchanges + WARP * work.scattered)
    throughput = gpu.compute_us(threads * (work.instructions + slots))
    resident = min(threads / gpu.multiprocessors, gpu.resident_threads)
    if resident * work.local_bytes > gpu.l1_bytes:
        throughput += gpu.memory_us(threads * work.local_traffic)
    spilled = max(work.register_bytes / WORD - gpu.tuning.state_registers, 0)
    spills = spilled * work.steps * max(gpu.memory_us(threads * WORD), gpu.cache_hit_us)
    times = {Bound.LATENCY: latency, Bound.THROUGHPUT: throughput, Bound.SPILLS: spills}
    return Estimate(max(latency, throughput) + spills, max(times, key=times.__getitem__))


def sunk_time(nodes: Iterable[Node], gpu: Gpu) -> float:
    """Each reduction that has left a loop takes a launch, and its terms a way through memory."""
    reductions = (node for node in nodes if terms_of(node))
    return sum(gpu.launch_us + gpu.memory_us(2 * _bytes(node.inputs)) for node in reductions)


def xla_time(loop: LoopNode, facts: Facts, gpu: Gpu) -> float:
    rewritten = [carry.current for carry in loop.carries if carry not in facts.slices]
    step = gpu.xla_step_us + gpu.memory_us(
        2 * _bytes(rewritten) + _bytes(y.element for y in loop.ys)
    )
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
