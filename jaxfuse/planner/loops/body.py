"""The body of a loop as a graph. Branches become selects, and inner loops stay loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxfuse.frontend import compat
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import BOOL, I32
from jaxfuse.planner import limits, support
from jaxfuse.planner.contract import contract
from jaxfuse.planner.graph import Node, Refusal, Var, constant, producers
from jaxfuse.planner.inline import Inliner, Notes, simplified


@dataclass(eq=False)
class State:
    """One carried array, at the start of a step and at the other times that it has a name."""

    current: Var
    init: Var
    next: Var
    final: Var


@dataclass(eq=False)
class Body:
    """Its nodes use the arrays of enclosing scopes directly, so a loop has no constants."""

    states: list[State]
    stacked: dict[Var, Var]  # each result with a time dimension, and what a step puts there
    count: Var  # steps done so far
    length: int | None = None  # of a scan
    reverse: bool = False
    predicate: Var | None = None  # of a while loop: a scalar, or one for each leading index
    enabled: Var | None = None  # false where a while loop is in a branch that is not taken
    nodes: list[Node] = field(default_factory=list)

    @property
    def results(self) -> list[Var]:
        tests = [var for var in (self.predicate, self.enabled) if var]
        return [*(state.next for state in self.states), *self.stacked.values(), *tests]

    def nested(self) -> Iterator[Body]:
        """This loop and all inside it."""
        yield self
        for node in self.nodes:
            if node.kind == "loop":
                yield from node.params["body"].nested()

    def close(self, eqn: Any, notes: Notes) -> Node:
        """Drop what nothing needs, and make the node that stands for the loop outside."""
        inside = set(self.nodes)
        self.nodes = list(producers(self.results, _inputs, lambda var: var.node not in inside))
        contract(self.nodes, self.results, notes.rounded)
        own = {self.count, *(state.current for state in self.states)}
        used = [*(s.init for s in self.states), *self.results]
        used += [var for node in self.nodes for var in node.inputs]
        free = [var for var in dict.fromkeys(used) if var not in own and var.node not in inside]
        outputs = (*(state.final for state in self.states), *self.stacked)
        return Node("loop", tuple(free), outputs, {"body": self}, eqn)


def _inputs(node: Node) -> Sequence[Var]:
    return node.inputs


class InLoop(Inliner):
    """Here nothing can be left to XLA: one node that cannot be fused refuses the whole loop."""

    def __init__(self, notes: Notes, depth: int = 1, enabled: Var | None = None) -> None:
        super().__init__(notes)
        self.depth, self.enabled = depth, enabled

    def add(self, node: Node) -> tuple[Var, ...]:
        if node.kind == "cond":
            return self._select_branch(node)
        if node.kind == "scan" and _is_short_and_stacks(node):
            return self._unroll(node)
        if node.kind in ("scan", "while"):
            node = self._inner(node, self.enabled).read(node).close(node.eqn, self.notes)
        elif reason := support.objection(node, in_loop=True):
            raise Refusal(reason, node)
        self.nodes.append(simplified(node))
        return node.outputs

    def read(self, loop: Node) -> Body:
        """Make this scope the body of a scan or a while loop. Its results get new arrays."""
        if reason := support.array_objection(loop):
            raise Refusal(reason)
        outputs = [Var(var.shape, var.dtype, var.aval) for var in loop.outputs]
        body = self._scan(loop, outputs) if loop.kind == "scan" else self._while(loop, outputs)
        body.nodes = self.nodes
        return body

    def _scan(self, scan: Node, outputs: list[Var]) -> Body:
        consts, inits, xs = _scan_operands(scan)
        count, currents = Var((), I32), [_like(var) for var in outputs[: len(inits)]]
        if not 0 < scan.params["length"] < 1 << 30:
            raise Refusal(f"it has {scan.params['length']} steps")
        results = self._step(scan, consts, currents, xs, count)
        states = [State(*parts) for parts in zip(currents, inits, results, outputs, strict=False)]
        for state in states:
            self._count_by_step(state, count)
        stacked = dict(zip(outputs[len(inits) :], results[len(inits) :], strict=True))
        return Body(states, stacked, count, scan.params["length"], scan.params["reverse"])

    def _while(self, loop: Node, outputs: list[Var]) -> Body:
        first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        inits, currents = loop.inputs[first + second :], [_like(var) for var in outputs]
        (predicate,) = self.inline(loop.params["cond_jaxpr"], [*loop.inputs[:first], *currents])
        consts = loop.inputs[first : first + second]
        nexts = self.inline(loop.params["body_jaxpr"], [*consts, *currents])
        states = [State(*parts) for parts in zip(currents, inits, nexts, outputs, strict=True)]
        return Body(states, {}, Var((), I32), predicate=predicate, enabled=self.enabled)

    def _step(
        self, scan: Node, consts: Sequence[Var], carry: Sequence[Var], xs: Sequence[Var], count: Var
    ) -> list[Var]:
        jaxpr, reverse = scan.params["jaxpr"], scan.params["reverse"]
        slices = [support.var_of(aval) for aval in jaxpr.in_avals[len(consts) + len(carry) :]]
        for x, element in zip(xs, slices, strict=True):
            self.nodes.append(Node("step", (x, count), (element,), {"reverse": reverse}))
        return self.inline(jaxpr, [*consts, *carry, *slices])

    def _count_by_step(self, state: State, count: Var) -> None:
        """Compute a counter from the step, which lets `x[i]` be loaded ahead like one of `xs`."""
        counter, update = state.current, state.next.node
        if not update or update.kind != "add" or state.init.constant is None:
            return
        others = [var for var in update.inputs if var is not counter]
        if dtypes.kind(counter.dtype) == "signed" and [o.constant is None for o in others] == [
            False
        ]:
            cast, scaled = Var((), counter.dtype), Var((), counter.dtype)
            self.nodes += [
                Node("convert_element_type", (count,), (cast,)),
                Node("mul", (cast, others[0]), (scaled,)),
                Node("add", (scaled, state.init), (counter,)),
            ]
            state.current = _like(counter)

    def _unroll(self, scan: Node) -> tuple[Var, ...]:
        consts, carry, xs = _scan_operands(scan)
        steps = []
        for count in range(scan.params["length"]):
            results = self._step(scan, consts, carry, xs, constant(count, I32))
            carry = results[: len(carry)]
            steps.append(results[len(carry) :])
        stacked = scan.outputs[len(carry) :]
        in_order = steps[::-1] if scan.params["reverse"] else steps
        for out, pieces in zip(stacked, zip(*in_order, strict=True), strict=True):
            self.nodes.append(Node("stack", pieces, (out,), {"axis": 0}, scan.eqn))
        return (*carry, *stacked)

    def _select_branch(self, cond: Node) -> tuple[Var, ...]:
        which, *operands = cond.inputs
        branches = []
        for number, jaxpr in enumerate(cond.params["branches"]):
            taken, enabled = Var((), BOOL), Var((), BOOL)
            self.nodes.append(Node("eq", (which, constant(number, which.dtype)), (taken,)))
            self.nodes.append(Node("and", (taken, self.enabled or taken), (enabled,)))
            branch = self._inner(cond, enabled)
            branches.append(branch.inline(jaxpr, operands))
            self.nodes += branch.nodes
        if cond.params.get("branches_platforms") is not None:
            raise Refusal("its branch depends on the platform", cond)
        for out, cases in zip(cond.outputs, zip(*branches, strict=True), strict=True):
            self.nodes.append(Node("select_n", (which, *cases), (out,), {}, cond.eqn))
        return cond.outputs

    def _inner(self, node: Node, enabled: Var | None) -> InLoop:
        if self.depth == limits.LOOP_DEPTH:
            raise Refusal(f"it is nested more than {limits.LOOP_DEPTH} deep", node)
        return InLoop(self.notes, self.depth + 1, enabled)


def _like(var: Var) -> Var:
    return Var(var.shape, var.dtype, var.aval)


def _scan_operands(scan: Node) -> tuple[Sequence[Var], Sequence[Var], Sequence[Var]]:
    consts, carry = compat.scan_counts(scan.eqn.params)
    return scan.inputs[:consts], scan.inputs[consts : consts + carry], scan.inputs[consts + carry :]


def _is_short_and_stacks(scan: Node) -> bool:
    stacks = len(scan.outputs) > len(_scan_operands(scan)[1])
    short = 0 < scan.params["length"] <= limits.UNROLLED_STEPS
    return stacks and short and support.array_objection(scan) is None
