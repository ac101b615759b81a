"""The time that XLA takes for a loop, or for the work that has left one, in microseconds.

XLA pays for launches and for state in memory on every step, but it spreads each step over the
whole GPU and gives products to the tensor cores. Its rates are at the low end of what was measured,
so a close call goes to XLA.
"""

import math

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, bytes_of
from jaxfuse.planner.mapping.work import expected_steps
from jaxfuse.planner.read.decompositions import FACTORIZATIONS
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.rules.reductions import terms_of

_DIRECT_PASSES, _ITERATIVE_PASSES = 10, 100


def xla_time(nest: LoopNode, facts: Facts, gpu: Gpu) -> float:
    times: dict[Node, float] = {}
    for loop, steps in reversed(list(expected_steps(nest))):
        inner = sum(times.get(node, 0) for node in loop.body if not node.is_decomposed)
        times[loop] = steps * (_xla_step_time(loop, facts, gpu) + inner)
    return times[nest]


def xla_time_around(nest: LoopNode, facts: Facts, gpu: Gpu, inner_us: float) -> float:
    """Of XLA's outermost loop alone, if the loops in one step take so long."""
    _, steps = next(expected_steps(nest))
    return steps * (_xla_step_time(nest, facts, gpu) + inner_us)


def moved_time(version: Version, gpu: Gpu) -> float:
    """Each reduction that has left a loop takes a launch, and its terms a way through memory."""
    number = version.nodes.index(version.loop)
    xs, nodes = set(version.loop.xs.values()), version.nodes[number + 1 :]
    ahead = (node for node in version.nodes[:number] if terms_of(node) and node.output in xs)
    us = sum(
        gpu.launch_us + gpu.memory_us(bytes_of([*n.inputs, n.output, n.output])) for n in ahead
    )
    reductions = (node for node in nodes if terms_of(node))
    us += sum(gpu.launch_us + gpu.memory_us(2 * bytes_of(node.inputs)) for node in reductions)
    us += sum(_scatter_time(node, gpu) for node in nodes if node.kind == "scatter-add")
    # For a recheck the host reads a predicate, as it does for a step of a while loop.
    return us + gpu.readback_us * sum(node.kind == kinds.RECHECK for node in nodes)


def gains_in_pairs(scan: LoopNode, gpu: Gpu) -> bool:
    """A stencil cannot write over its field, so XLA copies that back. Two steps need no copy."""
    field = max((carry.current.nbytes for carry in scan.carries), default=0)
    has_products = any(node.kind in kinds.MATRIX_PRODUCTS for node in scan.operations())
    is_plain = not (has_products or scan.ys) and all(x.nbytes < field for x in scan.xs.values())
    return is_plain and gpu.memory_us(2 * field) > gpu.xla_step_us


def _xla_step_time(loop: LoopNode, facts: Facts, gpu: Gpu) -> float:
    """Less that of its inner loops."""
    rewritten = [carry.current for carry in loop.carries if facts.rewrites(carry)]
    step = gpu.xla_step_us + gpu.memory_us(2 * bytes_of(rewritten))
    if loop.kind == "while":  # whose carries are masked one by one
        step += gpu.readback_us + gpu.launch_us * len(loop.carries)
    step += sum(_library_time(call, gpu) for call in loop.library_calls)
    for node in (n for n in loop.body if not (n.is_decomposed or isinstance(n, LoopNode))):
        if terms_of(node):  # which is a kernel of its own
            passes = 2 if node.kind == "dot_general" else 1  # whose result the next one reads
            step += gpu.launch_us + gpu.memory_us(
                bytes_of(node.inputs) + passes * node.output.nbytes
            )
        elif node.refusal and node.kind in kinds.SUMMING_SCATTERS:
            step += _scatter_time(node, gpu)
        else:
            step += gpu.compute_us(node.output.size * RULES[node.kind].cost(node))
    return step


def _library_time(call: Node, gpu: Gpu) -> float:
    """A direct factorization takes several launches and passes over its arrays, with transposes."""
    one_pass = gpu.launch_us + gpu.memory_us(bytes_of((*call.inputs, *call.outputs)))
    if not (found := FACTORIZATIONS.get(call.kind)):
        return 2 * one_pass
    return one_pass * (_ITERATIVE_PASSES if found.is_iterative else _DIRECT_PASSES)


def _scatter_time(scatter: Node, gpu: Gpu) -> float:
    """XLA adds with atomics, and those that meet in one cache line take turns."""
    _, indices, terms = scatter.inputs
    lines = min(math.ceil(scatter.output.nbytes / gpu.line_bytes), gpu.atomic_lines)
    atomics = terms.size * gpu.atomic_us / lines
    return gpu.launch_us + atomics + gpu.memory_us(2 * bytes_of([indices, terms]))
