"""Computes a scan's counters from its step, which lets `x[i]` be loaded ahead like one of `xs`."""

from functools import partial

from jax import Array, lax

from jaxfuse.planner.analyse.carries import counter_stride
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.rewrite.rewriter import Rewriter


def count_by_step(scope: Rewriter, loop: LoopNode) -> None:
    body = scope.inner()
    for carry in loop.carries if loop.control.length else ():
        if (stride := counter_stride(carry)) and (update := carry.next.node):
            arguments = [scope.now(carry.init), stride, loop.control.count]
            (counter,) = body.call(update.eqn, partial(_after_steps, update.kind), arguments)
            scope.replaced[carry.current] = counter
    for node in loop.body:
        if isinstance(node, LoopNode):
            count_by_step(body, node)
        else:
            body.keep(node)
    scope.add_loop(loop, body.nodes)


def _after_steps(kind: str, first: Array, stride: Array, count: Array) -> list[Array]:
    covered = lax.mul(lax.convert_element_type(count, stride.dtype), stride)
    return [lax.add(first, covered) if kind == "add" else lax.sub(first, covered)]
