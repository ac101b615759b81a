"""Reads each loop once, into a `LoopNode`. Branches become selects, and inner loops stay loops.

Nothing is decided here. An operation that no kernel can compute is kept with its refusal, since it
may yet leave the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir.dtypes import I32
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, Control, Stacked, make_loop
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import Decomposition, decomposition_of, zeros
from jaxfuse.planner.read.inline import Inliner
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import not_understood, understands

_MOST_STEPS = 1 << 30
_PARAMETERS = {
    "scan": understands("jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": understands("cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    "cond": understands("branches branches_platforms"),
    "custom_linear_solve": understands("const_lengths jaxprs"),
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
    if found := _objection(written, body.depth):
        scope.nodes.append(replace(written, refusal=found))
    else:
        scope.nodes.append(body.scan(written) if written.kind == "scan" else body.while_(written))
    return written.outputs


def _objection(written: Node, depth: int) -> Refusal | None:
    if depth > limits.LOOP_DEPTH:
        return refusal(Cause.NESTED_TOO_DEEP, limit=limits.LOOP_DEPTH)
    length = written.params.get("length", 2)
    if not isinstance(length, int) or not 1 < length < _MOST_STEPS:
        return refusal(Cause.TRIP_COUNT, length=length)
    return support.form_objection(written, _PARAMETERS[written.kind])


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
        self.decomposed = 0  # nodes that decompositions have added, to the whole nest

    def add(self, node: Node) -> Sequence[Var]:
        if node.kind in kinds.LOOPS:
            return add_loop(self, node)
        if node.kind in _PARAMETERS:
            if found := not_understood(node.params, _PARAMETERS[node.kind]):
                return self._refused(node, found)
            return self._branch(node) if node.kind == "cond" else self._linear_solve(node)
        match decomposition_of(node):
            case None:
                return super().add(node)
            case Refusal() as too_large:
                return self._refused(node, too_large)
            case decomposition:
                return self._decomposed(node, decomposition)

    def scan(self, scan: Node) -> Node:
        consts, inits, xs = _scan_operands(scan)
        jaxpr, reverse = scan.params["jaxpr"], scan.params["reverse"]
        count, currents = _counter(), [var.like() for var in scan.outputs[: len(inits)]]
        slices = [support.var_of(aval) for aval in jaxpr.in_avals[len(consts) + len(inits) :]]
        for x, element in zip(xs, slices, strict=True):
            self.nodes.append(Node("step", (x, count), (element,), {"reverse": reverse}))
        results = self.inline(jaxpr, [*consts, *currents, *slices])
        carries = [*map(Carried, inits, currents, results, scan.outputs)]
        ys = [*map(Stacked, results[len(inits) :], scan.outputs[len(inits) :])]
        control = Control(count, scan.params["length"], reverse)
        return make_loop(scan, control, carries, ys, self.nodes)

    def while_(self, loop: Node) -> Node:
        first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        inits, currents = loop.inputs[first + second :], [var.like() for var in loop.outputs]
        (predicate,) = self.inline(loop.params["cond_jaxpr"], [*loop.inputs[:first], *currents])
        consts = loop.inputs[first : first + second]
        nexts = self.inline(loop.params["body_jaxpr"], [*consts, *currents])
        carries = [*map(Carried, inits, currents, nexts, loop.outputs)]
        control = Control(_counter(), predicate=predicate, enabled=self.enabled)
        return make_loop(loop, control, carries, (), self.nodes)

    def _branch(self, cond: Node) -> Sequence[Var]:
        """Every branch is computed, and one is selected."""
        which, *operands = cond.inputs
        jaxprs = cond.params["branches"]
        if (platforms := cond.params.get("branches_platforms")) is not None:
            named = {name for names in platforms for name in names or ()}
            if None not in platforms or named & {"cpu", "cuda", "gpu"}:
                return self._refused(cond, refusal(Cause.DEPENDS_ON_PLATFORM))
            return self.inline(jaxprs[platforms.index(None)], operands)  # as in `jnp.diag`
        if self.depth == limits.LOOP_DEPTH:
            return self._refused(cond, refusal(Cause.NESTED_TOO_DEEP, limit=limits.LOOP_DEPTH))

        def are_taken(which: Array, *enabled: Array) -> list[Array]:
            taken = [lax.eq(which, which.dtype.type(number)) for number in range(len(jaxprs))]
            return [lax.bitwise_and(test, *enabled) if enabled else test for test in taken]

        tests = self.call(cond.eqn, are_taken, [which, *filter(None, [self.enabled])])
        branches = []
        for jaxpr, taken in zip(jaxprs, tests, strict=True):
            branch = _Body(self, taken)
            branches.append(branch.inline(jaxpr, operands))
            self.nodes += branch.nodes
        select = lambda *operands: [lax.select_n(*operands)]
        return [
            self.call(cond.eqn, select, [which, *cases])[0] if len(set(cases)) > 1 else cases[0]
            for cases in zip(*branches, strict=True)
        ]

    def _linear_solve(self, node: Node) -> list[Var]:
        """Its operands are the constants of four functions, then the right-hand side."""
        counts = node.params["const_lengths"]
        first = counts.matvec + counts.vecmat
        operands = [*node.inputs[first : first + counts.solve], *node.inputs[sum(counts) :]]
        return self.inline(node.params["jaxprs"].solve, operands, node.eqn)

    def _decomposed(self, node: Node, decomposition: Decomposition) -> Sequence[Var]:
        if self.outermost.decomposed > limits.DECOMPOSED_NODES:
            return self._refused(node, refusal(Cause.STEP_TOO_LARGE))
        before = len(self.nodes)
        results = self.call(node.eqn, decomposition, node.inputs)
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
