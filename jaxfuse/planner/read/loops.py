"""Reads each loop once, into a `LoopNode`. Branches become selects, and inner loops stay loops.

A branch that signals an error becomes a trap. Nothing else is decided here. An operation that no
kernel can compute is kept with its refusal, since it may yet leave the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.ir.dtypes import I32
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, Control, Stacked, make_loop
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.graph.votes import as_vote
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import (
    DECOMPOSED,
    Decomposition,
    decomposition_of,
    is_lengthy,
    zeros,
)
from jaxfuse.planner.read.errors import any_behind, error_branch
from jaxfuse.planner.read.expansions import kinds_in, voted_rank
from jaxfuse.planner.read.inline import BRANCHES, Inliner, judged
from jaxfuse.planner.read.lattices import on_a_lattice
from jaxfuse.planner.read.ravels import unravelled
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.rules.indexing import SCATTER_OPS
from jaxfuse.planner.rules.parameters import not_understood, understands

_MOST_STEPS = 1 << 30
_PARAMETERS = {
    "scan": understands("jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": understands("cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    "cond": BRANCHES,
}


def add_loop(scope: Inliner, written: Node) -> Sequence[Var]:
    """Adds a scan or a while loop to a scope, and gives its results."""
    is_short = written.kind == "scan" and written.params["length"] in (0, 1)
    if (
        is_short
        and not written.has_effects
        and not not_understood(written.params, _PARAMETERS["scan"])
    ):
        return _without_loop(scope, written)
    body = _Body(scope)
    body.operands.update(written.inputs)
    if found := _objection(written, body.depth):
        scope.nodes.append(replace(written, refusal=found))
        return written.outputs
    scope.nodes.append(body.scan(written) if written.kind == "scan" else body.while_(written))
    return [var if var.size else var.like() for var in written.outputs]


def as_loop(scope: Inliner, scan: Node) -> Node:
    """A scan as a `LoopNode`, even if it has only one step."""
    body = _Body(scope)
    body.state.update(scan.inputs)  # nothing is hoisted out of it
    return body.scan(scan)


def is_harmless(node: Node) -> bool:
    """Whether it is sure to end and to do no harm where the loop would not have run it."""
    has_form = node.kind in RULES or node.kind in DECOMPOSED
    return has_form and not node.has_effects and node.kind != kinds.TRAP


def _objection(written: Node, depth: int) -> Refusal | None:
    if depth > limits.LOOP_DEPTH:
        return refusal(Cause.NESTED_TOO_DEEP, limit=limits.LOOP_DEPTH)
    length = written.params.get("length", 2)
    if not isinstance(length, int) or not 1 < length < _MOST_STEPS:
        return refusal(Cause.TRIP_COUNT, length=length)
    found = support.form_objection(written, _PARAMETERS[written.kind])
    has_results = any(var.size for var in written.outputs)  # empty ones beside them are dropped
    return None if found and found.cause is Cause.EMPTY_ARRAY and has_results else found


def _without_loop(scope: Inliner, scan: Node) -> list[Var]:
    """A scan of no step, or of one."""
    consts, inits, xs = _scan_operands(scan)
    if scan.params["length"] == 0:
        types = [var.aval for var in scan.outputs[len(inits) :]]
        return [*inits, *scope.call(scan.eqn, lambda: [*map(zeros, types)], [])]
    slices = scope.call(scan.eqn, lambda *xs: [lax.squeeze(x, [0]) for x in xs], xs)
    results = scope.inline(scan.params["jaxpr"], [*consts, *inits, *slices], scan.eqn)
    finals, ys = results[: len(inits)], results[len(inits) :]
    return [*finals, *scope.call(scan.eqn, lambda *ys: [lax.expand_dims(y, [0]) for y in ys], ys)]


class _Body(Inliner):
    """The scope of a step, or of a branch within one."""

    def __init__(self, outer: Inliner, enabled: Var | None = None) -> None:
        super().__init__(outer.notes)
        around = outer if isinstance(outer, _Body) else None
        self.depth: int = around.depth + 1 if around else 1
        self.enabled: Var | None = enabled or (around.enabled if around else None)
        self.outermost: _Body = around.outermost if around else self
        self.may_trap: bool = around.may_trap if around else True
        self.carried: Sequence[Var] = around.carried if around else ()  # by the innermost loop
        self.state: set[Var] = set()  # the carries and counts of the whole nest
        self.operands: set[Var] = set()  # of the outermost loop
        self.library_calls: list[Node] = []
        self.decomposed = 0  # nodes that decompositions have added, to the whole nest

    def add(self, node: Node) -> Sequence[Var]:
        if not node.has_effects and not any(var.size for var in node.outputs):
            return [var.like() for var in node.outputs]
        if node.kind in kinds.LOOPS:
            return add_loop(self, node)
        if node.kind in _PARAMETERS:
            if found := not_understood(node.params, _PARAMETERS[node.kind]):
                return self._refused(node, found)
            return self._branch(node)
        if node.kind == "reshape" and node.params["dimensions"] and not node.is_sharded:
            order, shape = node.params["dimensions"], node.output.shape  # as `vmap` makes it
            return self.call(node.eqn, lambda x: [x.transpose(order).reshape(shape)], node.inputs)
        if over_fields := unravelled(node):
            return self.call(node.eqn, *over_fields)
        if node.kind in SCATTER_OPS and (spread := on_a_lattice(judged(node))):
            return self.call(node.eqn, spread, node.inputs[::2])
        match decomposition_of(node):
            case None:
                return super().add(node)
            case Refusal() as too_large:
                return self._refused(node, too_large)
            case _ if is_lengthy(node) and self._will_be_hoisted(node):
                return super().add(node)
            case decomposition:
                return self._decomposed(node, decomposition)

    def _will_be_hoisted(self, node: Node) -> bool:
        """Whether it depends on no state of the nest, nor on anything else that stays in it."""
        state, operands = self.outermost.state, self.outermost.operands
        makers = producers(node.inputs, lambda n: n.inputs, lambda v: v in state or v in operands)
        needed = chain([node], makers)
        return all(is_harmless(each) and state.isdisjoint(each.inputs) for each in needed)

    def expand(self, eqn: Any, expansion: Jaxpr, args: list[Var]) -> list[Var]:
        results = super().expand(eqn, expansion, args)
        node = results[0].node if len(args) == len(results) == 1 else None
        if not node or node not in self.nodes[-1:] or not (rank := voted_rank(eqn, node, args[0])):
            return results
        if rank < len(args[0].shape):  # the other dimensions belong to each problem
            # `vmap` moves the lanes to the front of a carry, but not of what a loop closes over.
            if all(var.shape[:rank] != args[0].shape[:rank] for var in self.carried):
                return results
            reduce = getattr(lax, node.kind)
            in_two = lambda x: [reduce(reduce(x, range(rank, x.ndim)), range(rank))]
            results = self.call(eqn, in_two, args)
        self.nodes.append(as_vote(self.nodes.pop()))
        return results

    def scan(self, scan: Node) -> Node:
        consts, inits, xs = _scan_operands(scan)
        jaxpr, reverse = scan.params["jaxpr"], scan.params["reverse"]
        count, currents = _counter(), [var.like() for var in scan.outputs[: len(inits)]]
        slices = [support.var_of(aval) for aval in jaxpr.in_avals[len(consts) + len(inits) :]]
        for x, element in zip(xs, slices, strict=True):
            if element.size:
                self.nodes.append(Node("step", (x, count), (element,), {"reverse": reverse}))
        self.carried = currents
        self.outermost.state |= {count, *currents}
        results = self.inline(jaxpr, [*consts, *currents, *slices], scan.eqn)
        numbers = range(len(results))
        carries = [*map(Carried, inits, currents, results, scan.outputs, numbers)]
        ys = [*map(Stacked, results, scan.outputs, numbers)][len(inits) :]
        control = Control(count, scan.params["length"], reverse)
        return self._loop(scan, control, carries, ys)

    def while_(self, loop: Node) -> Node:
        first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        inits, currents = loop.inputs[first + second :], [var.like() for var in loop.outputs]
        self.carried = currents
        self.outermost.state.update(currents)
        # A trap is noted by the step that it is in, and no step follows the last test.
        may_trap, self.may_trap = self.may_trap, False
        tested = [*loop.inputs[:first], *currents]
        (predicate,) = self.inline(loop.params["cond_jaxpr"], tested, loop.eqn)
        self.may_trap, consts = may_trap, loop.inputs[first : first + second]
        nexts = self.inline(loop.params["body_jaxpr"], [*consts, *currents], loop.eqn)
        carries = [*map(Carried, inits, currents, nexts, loop.outputs, range(len(nexts)))]
        control = Control(_counter(), predicate=predicate, enabled=self.enabled)
        return self._loop(loop, control, carries, [])

    def _loop(
        self, written: Node, control: Control, carries: list[Carried], ys: list[Stacked]
    ) -> Node:
        carries, ys = [c for c in carries if c.final.size], [y for y in ys if y.whole.size]
        return make_loop(
            written, control, carries, ys, self.nodes, library_calls=self.library_calls
        )

    def _branch(self, cond: Node) -> Sequence[Var]:
        """Every branch is computed, and one is selected."""
        which, *operands = cond.inputs
        jaxprs = cond.params["branches"]
        if cond.params.get("branches_platforms") is not None:  # and none of them is this one
            return self._refused(cond, refusal(Cause.DEPENDS_ON_PLATFORM))
        if (trapped := error_branch(cond, self.notes.constants)) is not None:
            if not self.may_trap:
                return self._refused(cond, refusal(Cause.CHECK_IN_PREDICATE))
            return self._trap(cond, trapped)
        if self.depth == limits.LOOP_DEPTH:
            return self._refused(cond, refusal(Cause.NESTED_TOO_DEEP, limit=limits.LOOP_DEPTH))

        def are_taken(which: Array, *enabled: Array) -> list[Array]:
            taken = [lax.eq(which, which.dtype.type(number)) for number in range(len(jaxprs))]
            return [lax.bitwise_and(test, *enabled) if enabled else test for test in taken]

        tests = self.call(cond.eqn, are_taken, [which, *filter(None, [self.enabled])])
        branches = []
        for jaxpr, taken in zip(jaxprs, tests, strict=True):
            branch = _Body(self, taken)
            branches.append(branch.inline(jaxpr, operands, cond.eqn))
            self.nodes += branch.nodes
            self.library_calls += branch.library_calls
        select = lambda *operands: [lax.select_n(*operands)]
        return [
            self.call(cond.eqn, select, [which, *cases])[0] if len(set(cases)) > 1 else cases[0]
            for cases in zip(*branches, strict=True)
        ]

    def _trap(self, cond: Node, trapped: int) -> Sequence[Var]:
        """The results of the other branch, which stand unless some thread would take this one."""
        which, *operands = cond.inputs
        if trapped and (test := any_behind(which)):
            # Some thread finds one among its own lanes just if there is one among all.
            self.nodes.append(as_vote(replace(test, outputs=(test.output.like(),))))
            taken = self.nodes[-1].output
        else:
            (taken,) = self.call(cond.eqn, lambda x: [lax.eq(x, x.dtype.type(trapped))], [which])
        if self.enabled:  # in this order, for `rewrite.traps`
            (taken,) = self.call(cond.eqn, lambda a, b: [a & b], [taken, self.enabled])

        def guarded(var: Var) -> Var:
            result = var.like()
            if var.size:
                self.nodes.append(Node(kinds.TRAP, (var, taken), (result,), eqn=cond.eqn))
            return result

        branch = cond.params["branches"][1 - trapped]
        if "while" in kinds_in(branch):  # it might never end where the trap is taken
            operands = [*map(guarded, operands)]
        return [*map(guarded, self.inline(branch, operands, cond.eqn))]

    def _decomposed(self, node: Node, decomposition: Decomposition) -> Sequence[Var]:
        if self.outermost.decomposed > limits.DECOMPOSED_NODES:
            return self._refused(node, refusal(Cause.STEP_TOO_LARGE))
        self.library_calls += [node] if node.inputs else []
        before = len(self.nodes)
        results = self.call(node.eqn, decomposition, node.inputs)
        self.nodes[before:] = (replace(part, is_decomposed=True) for part in self.nodes[before:])
        self.outermost.decomposed += len(self.nodes) - before
        return results

    def _refused(self, node: Node, found: Refusal) -> Sequence[Var]:
        self.nodes.append(replace(node, refusal=found))
        return node.outputs


def _counter() -> Var:
    return support.var_of(jax.core.ShapedArray((), I32))


def _scan_operands(scan: Node) -> tuple[Sequence[Var], Sequence[Var], Sequence[Var]]:
    consts, carry = compat.scan_counts(scan.eqn.params)
    return scan.inputs[:consts], scan.inputs[consts : consts + carry], scan.inputs[consts + carry :]
