"""Drops the carries that never change, and those that nothing needs.

A library's loop carries all that any of its options could want, and JAX prunes no while loop.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from jaxfuse.planner.analyse.dependence import live_in
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rewrite.rewriter import Rewriter


def drop_invariants(scope: Rewriter, loop: LoopNode) -> None:
    body = scope.inner()
    for node in loop.body:
        if isinstance(node, LoopNode):
            drop_invariants(body, node)
        elif source := _handed_on(node, scope):
            scope.replaced[node.output] = source
        else:
            body.keep(node)
    changing = [carry for carry in loop.carries if scope.now(carry.next) is not carry.current]
    if len(changing) == len(loop.carries) or not changing:
        scope.add_loop(loop, body.nodes)
        return
    for carry in set(loop.carries).difference(changing):
        scope.replaced[carry.current] = scope.replaced[carry.final] = carry.init
    without = scope.inner()
    without.keep_all(body.nodes)
    scope.add_loop(loop, without.nodes, changing)


def _handed_on(node: Node, scope: Rewriter) -> Var | None:
    """The input that a node returns unchanged, as `where(mask, x, x)` does."""
    if node.kind not in ("identity", "select_n") or node.refusal or node.output.is_named:
        return None
    first, *others = map(scope.now, node.inputs[node.kind == "select_n" :])
    is_same = first.shape == node.output.shape and all(other is first for other in others)
    return first if is_same else None


def drop_dead(used: Iterable[Var], scope: Rewriter, loop: LoopNode) -> None:
    live = live_in(loop, used)
    if loop.has_effects or live.isdisjoint(loop.outputs):
        scope.keep(loop)
    else:
        _keep_only(live, scope, loop)


def _keep_only(live: Collection[Var], scope: Rewriter, loop: LoopNode) -> None:
    body = scope.inner()
    for node in (node for node in loop.body if any(var in live for var in node.outputs)):
        if isinstance(node, LoopNode):
            _keep_only(live, body, node)
        else:
            body.keep(node)
    carries = [replace(c, is_used=c.final in live) for c in loop.carries if c.current in live]
    scope.add_loop(loop, body.nodes, carries, [y for y in loop.ys if y.whole in live])
