"""What a user can do about a loop that stays with XLA.

A refusal names one obstacle, and there may be another behind it. So advice is tried before it is
given: the loop is planned again without the nodes that following it would take out.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from jaxfuse import compat
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.carries import products_of_inputs, totals_in
from jaxfuse.planner.analyse.uses import Use, uses_in
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.loops import map_loop
from jaxfuse.planner.read.function import read_function
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.summaries import stacked
from jaxfuse.planner.rules.reductions import terms_of
from jaxfuse.planner.setting import Target


@dataclass(frozen=True)
class _Advice:
    words: str
    takes_out: Callable[[LoopNode], list[Node]]
    returns_inputs: bool = False  # of those nodes, among the `ys`, which only a scan has


def _callbacks(loop: LoopNode) -> list[Node]:
    """Those that only look on. One that hands something back, or writes to a ref, has to stay."""
    return [
        node
        for node in loop.body
        if node.has_effects and not node.outputs and not any(v.dtype.hasobject for v in node.inputs)
    ]


def _predicates(loop: LoopNode) -> list[Node]:
    uses = uses_in(loop, totals_in(loop))
    return [
        n
        for n in loop.operations()
        if terms_of(n) > limits.FEW_VALUES and Use.PREDICATE in uses[n.output]
    ]


def _summaries(loop: LoopNode) -> list[Node]:
    uses = uses_in(loop, totals_in(loop))
    return [
        n for n in loop.body if terms_of(n) > limits.FEW_VALUES and uses[n.output] is Use.RETURNED
    ]


_ADVICE = {
    Cause.EFFECTS: _Advice(
        "return the values from the loop, and print them or pass them on after it", _callbacks, True
    ),
    Cause.PRODUCT_OF_INPUTS: _Advice(
        "multiply before the loop, for all steps at once", products_of_inputs
    ),
    Cause.PREDICATE_OVER_LANES: _Advice(
        "vmap a loop over one lane, so that each lane stops by itself", _predicates
    ),
    Cause.SUMMARY_TOO_LARGE: _Advice(
        "return the summands from the loop, and sum them after it", _summaries, True
    ),
}


def advice_for(written: Node, refusal: Refusal, target: Target) -> str:
    """How to rewrite a loop so that it fuses. "" if no way is known, or the loop is a library's."""
    advice, eqn = _ADVICE.get(refusal.cause), written.eqn
    if advice is None or not compat.is_users_loop(eqn):
        return ""
    avals = [var.aval for var in written.operands]
    alone = compat.trace_like(eqn, lambda *operands: compat.rebind(eqn, operands), avals)
    graph = read_function(alone, target.platform)
    loop = next((node for node in graph.nodes if isinstance(node, LoopNode)), None)
    if loop is None or (advice.returns_inputs and not loop.control.length):
        return ""
    scope = Rewriter(Notes(dict(graph.constants), platform=target.platform))
    scope.keep_all(graph.nodes[: graph.nodes.index(loop)])
    followed = _without(advice.takes_out(loop), advice.returns_inputs, scope, loop)
    planned = map_loop(followed, followed.outputs, scope.notes, target)
    return "" if isinstance(planned, Refusal) else advice.words


def _without(
    gone: Collection[Node], returns_inputs: bool, scope: Rewriter, loop: LoopNode
) -> LoopNode:
    """Adds a loop to which the results of some of its nodes are given from outside."""
    body, ys = scope.inner(), list(loop.ys)
    for node in loop.body:
        if node in gone:
            scope.replaced |= {var: var.like() for var in node.outputs}
            changing = (var for var in node.inputs if var in loop.defined)
            ys += [stacked(var, loop) for var in changing if returns_inputs]
        elif isinstance(node, LoopNode):
            _without(gone, returns_inputs, body, node)
        else:
            body.keep(node)
    return scope.add_loop(loop, body.nodes, ys=ys)
