"""Computes a loop's counters from its step, which lets `x[i]` be loaded ahead like one of `xs`.

A short inner while loop that only counts becomes a scan first, such as that over the stages of a
Runge-Kutta step. Unrolled, its arrays are registers and its coefficients literals.
"""

from dataclasses import replace
from functools import partial

from jax import Array, lax

from jaxfuse.planner import limits
from jaxfuse.planner.analyse.carries import counter_stride
from jaxfuse.planner.analyse.predicates import Count, count_of
from jaxfuse.planner.graph.loops import Control, LoopNode
from jaxfuse.planner.rewrite.rewriter import Rewriter


def count_by_step(scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    if is_inner and (count := count_of(loop)) and _suits_a_scan(loop, count):
        loop = _as_scan(scope.inner(), loop, count)
    body = scope.inner()
    for carry in loop.carries if loop.control.length else ():
        if (stride := counter_stride(carry)) and (update := carry.next.node):
            arguments = [scope.now(carry.init), stride, loop.control.count]
            (counter,) = body.call(update.eqn, partial(_after_steps, update.kind), arguments)
            scope.replaced[carry.current] = counter
    for node in loop.body:
        if isinstance(node, LoopNode):
            count_by_step(body, node, is_inner=True)
        else:
            body.keep(node)
    scope.add_loop(loop, body.nodes)


def _after_steps(kind: str, first: Array, stride: Array, count: Array) -> list[Array]:
    covered = lax.mul(lax.convert_element_type(count, stride.dtype), stride)
    return [lax.add(first, covered) if kind == "add" else lax.sub(first, covered)]


def _suits_a_scan(loop: LoopNode, count: Count) -> bool:
    """Steps before the counter's start are computed and dropped, so they must be harmless."""
    may_harm = loop.has_traps or any(inner.has_while for inner in loop.inner_loops)
    is_short = count.fewest_steps > 0 and 1 < count.most_steps <= limits.COUNTED_STEPS
    return is_short and not (may_harm and len(count.starts) > 1)


def _as_scan(scope: Rewriter, loop: LoopNode, count: Count) -> LoopNode:
    """It runs from the earliest start. Until the counter's own, a step changes nothing."""
    control, leader = Control(loop.control.count, count.most_steps), count.carry
    body, carries = scope.inner(), list(loop.carries)
    if len(count.starts) == 1:
        body.keep_all(loop.body)
        return scope.add_loop(loop, body.nodes, control=control)

    def counter(step: Array, start: Array) -> list[Array]:
        now = lax.convert_element_type(step, start.dtype) + start.dtype.type(count.starts[0])
        return [now, lax.ge(now, start)]

    arguments = [control.count, scope.now(leader.init)]
    scope.replaced[leader.current], has_begun = body.call(loop.eqn, counter, arguments)
    body.keep_all(loop.body)
    select = lambda *operands: [lax.select_n(*operands)]
    for number, carry in enumerate(carries):
        if carry is not leader:
            cases = [carry.current, scope.now(carry.next)]
            carries[number] = replace(
                carry, next=body.call(loop.eqn, select, [has_begun, *cases])[0]
            )
    return scope.add_loop(loop, body.nodes, carries, control=control)
