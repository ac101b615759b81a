"""Tries the ways to run a loop as one kernel, and says what stood in the way if none works."""

from collections.abc import Callable

from jaxfuse.ir.plan import Plan
from jaxfuse.planner import limits
from jaxfuse.planner.assembly import Assembly
from jaxfuse.planner.graph import Node, Refusal, Var
from jaxfuse.planner.inline import Notes
from jaxfuse.planner.loops.accumulators import Accumulators
from jaxfuse.planner.loops.body import InLoop
from jaxfuse.planner.loops.lanes import find_layout
from jaxfuse.planner.tasks import Kind, Task

# (the shortest sum to move out of the loop, whether a sum may be spread over threads)
_WAYS = ((8, True), (8, False), (2, False), (None, False))

_REWRITES = {
    "reduce_or": "vmap a loop over one lane, so that each lane stops by itself",
    "reduce_and": "vmap a loop over one lane, so that each lane stops by itself",
    "reduce_sum": "return the summands from the loop, and sum them after it",
    "dot_general": "if a factor does not depend on the carry, multiply before the loop",
    "debug_callback": "return the values from the loop, and look at them after it",
    "debug_print": "return the values from the loop, and print them after it",
    "io_callback": "return the values from the loop, and pass them on after it",
}


def fuse_loop(
    loop: Node, notes: Notes, veto: Callable[[Plan], str | None]
) -> tuple[list[Node], tuple[Var, ...]]:
    """The nodes that replace a scan or while loop, and the arrays that replace its results."""
    refusals = []
    for shortest_sum, spread_sums in _WAYS:
        scope = InLoop(notes)
        body = scope.read(loop)
        results = (*(state.final for state in body.states), *body.stacked)
        moves = shortest_sum is not None and body.length is not None
        after = Accumulators(body, scope, shortest_sum or 0).move_sums() if moves else []
        node = body.close(loop.eqn, notes)
        try:
            node.params = {"body": body, "layout": find_layout(body, spread_sums)}
            plan = _trial_plan(node)
        except Refusal as refusal:
            refusals.append(refusal)
            if not any(
                n.kind.startswith(("reduce_", "arg", "dot_"))
                for b in body.nested()
                for n in b.nodes
            ):
                break
            continue
        if reason := veto(plan):
            raise Refusal(reason)
        # On several devices XLA may yet have to run the loop as it was written.
        node.operands, node.params = loop.operands, {**node.params, "moved_sums": bool(after)}
        return [node, *after], results
    raise refusals[0]


def _trial_plan(node: Node) -> Plan:
    operands = set(node.inputs)
    task = Task(Kind.LOOP, node, node.outputs, frozenset(operands))
    assembly = Assembly([task], operands.__contains__, limit=limits.LOOP_VALUES)
    return assembly.plan(set(node.outputs))


def explain_refusal(refusal: Refusal) -> str:
    node = refusal.node
    if node is None:
        return f"the loop stays with XLA: {refusal.reason}"
    where = f"{node.primitive} at {node.line}" if node.line else node.primitive
    rewrite = f"; to fuse it, {_REWRITES[node.primitive]}" if node.primitive in _REWRITES else ""
    return f"the loop stays with XLA because of {where}: {refusal.reason}{rewrite}"
