"""Tries the ways to run a loop as one kernel, and says what stood in the way if none works."""

import itertools
from typing import NamedTuple

from jaxfuse.ir.plan import Plan
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.assembly import Assembly
from jaxfuse.planner.assemble.tasks import Kind, Task
from jaxfuse.planner.graph.nodes import Node, Refusal, Var, producers
from jaxfuse.planner.loops.invariants import Invariants
from jaxfuse.planner.loops.lanes import find_layout
from jaxfuse.planner.loops.profit import check_profit
from jaxfuse.planner.loops.reading import InLoop, read_loop
from jaxfuse.planner.loops.summaries import summary_lengths
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner, Notes, simplified
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.setting import Veto


class _Way(NamedTuple):
    """What to do about sums. Whether one is over lanes or within a lane shows only by trying."""

    shortest_moved: int | None  # out of the loop
    spread: bool  # over neighbouring threads


_WAYS = (
    _Way(8, spread=True),
    _Way(8, spread=False),
    _Way(limits.UNROLLED_TERMS + 1, spread=False),
    _Way(2, spread=False),
    _Way(None, spread=False),
)
_SUMMARY_TRIES = 3  # lengths of the reductions among a scan's results, to move those and longer

_STOP_APART = "vmap a loop over one lane, so that each lane stops by itself"
_REWRITES = {
    "reduce_or": _STOP_APART,
    "reduce_and": _STOP_APART,
    "reduce_sum": "return the summands from the loop, and sum them after it",
    "dot_general": "if a factor does not depend on the carry, multiply before the loop",
    "debug_callback": "return the values from the loop, and look at them after it",
    "debug_print": "return the values from the loop, and print them after it",
    "io_callback": "return the values from the loop, and pass them on after it",
}


class _AroundLoop(Inliner):
    def add(self, node: Node) -> tuple[Var, ...]:
        node.reason = support.objection(node, in_loop=False)
        self.nodes.append(simplified(node))
        return node.outputs


def fuse_loop(loop: Node, notes: Notes, veto: Veto) -> tuple[list[Node], tuple[Var, ...]]:
    """The nodes that replace a scan or while loop, and the arrays that replace its results."""
    written = _read(loop, notes, None, None).loop
    # Stacking the terms of a result costs memory, so it comes after all else has failed.
    summaries = [None, *summary_lengths(written.params["body"])[:_SUMMARY_TRIES]]
    nodes = [node for body in written.params["body"].nested() for node in body.nodes]
    has_sums = any(family_of(node) is Family.REDUCTION for node in nodes)
    refusals = []
    for summary, way in itertools.product(summaries, _WAYS if has_sums else _WAYS[-1:]):
        try:
            node, replacement, results = _read(loop, notes, way.shortest_moved, summary)
            body = node.params["body"]
            node.params = {"body": body, "layout": find_layout(body, way.spread)}
            plan = _trial_plan(node, replacement)
            check_profit(plan, written.params["body"])
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if reason := veto(plan):
            raise Refusal(reason)
        # On several devices XLA may yet have to run the loop as it was written.
        node.operands = loop.operands
        node.params = {**node.params, "moved_sums": node.outputs != results}
        return replacement, results
    raise refusals[0]


class _Reading(NamedTuple):
    loop: Node
    nodes: list[Node]  # the loop, with what has been moved before and after it
    results: tuple[Var, ...]


def _read(
    loop: Node, notes: Notes, shortest_sum: int | None, shortest_summary: int | None
) -> _Reading:
    before, after = _AroundLoop(notes), _AroundLoop(notes)
    inner = InLoop(Invariants(loop, before), shortest_sum)
    node, results = read_loop(loop, after, inner, shortest_summary)
    return _Reading(node, [*before.nodes, *after.nodes], results)


def _trial_plan(node: Node, around: list[Node]) -> Plan:
    """It loads the loop's operands, but computes light work that has moved out, such as a mask."""
    light = {n for n in around if not n.reason and family_of(n) not in (None, Family.REDUCTION)}
    is_loaded = lambda var: var.node not in light
    inlined = producers(node.inputs, lambda n: n.inputs, is_loaded)
    operands = {var for n in (node, *inlined) for var in n.inputs if is_loaded(var)}
    task = Task(Kind.LOOP, node, node.outputs, frozenset(operands))
    assembly = Assembly([task], operands.__contains__, limit=limits.LOOP_VALUES)
    plan = assembly.plan(set(node.outputs))
    if plan.instructions > limits.LOOP_INSTRUCTIONS:
        raise Refusal(f"a step takes a lane more than {limits.LOOP_INSTRUCTIONS} instructions")
    return plan


def explain_refusal(refusal: Refusal) -> str:
    node = refusal.node
    if node is None:
        return f"the loop stays with XLA: {refusal.reason}"
    where = f"{node.primitive} at {node.line}" if node.line else node.primitive
    rewrite = f"; to fuse it, {_REWRITES[node.primitive]}" if node.primitive in _REWRITES else ""
    return f"the loop stays with XLA because of {where}: {refusal.reason}{rewrite}"
