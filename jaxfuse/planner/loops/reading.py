"""Reads a loop into a `Body`. Branches become selects, and inner loops stay loops."""

from __future__ import annotations

from collections.abc import Sequence

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import BOOL, I32
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Refusal, Var, constant
from jaxfuse.planner.loops.accumulators import move_sums
from jaxfuse.planner.loops.body import Body, State, like
from jaxfuse.planner.loops.expansions import expand, written_out
from jaxfuse.planner.loops.invariants import Invariants
from jaxfuse.planner.loops.summaries import move_summaries
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner, simplified

_MOST_STEPS = 1 << 30


def read_loop(
    loop: Node, outer: Inliner, inner: InLoop, shortest_summary: int | None = None
) -> tuple[Node, tuple[Var, ...]]:
    """Adds to `outer` the loop and what finishes its sums. Returns its node and its results."""
    body = inner.read(loop)
    outputs, position = body.outputs, len(outer.nodes)
    moved = move_sums(body, inner, outer, inner.shortest_sum) if inner.shortest_sum else {}
    inner.invariants.remove_from(body)  # the terms of a moved sum are new nodes
    if shortest_summary:
        moved |= move_summaries(body, outer, shortest_summary)
    node = body.close(loop.eqn, outer.notes)
    outer.nodes.insert(position, node)
    return node, tuple(moved.get(var, var) for var in outputs)


class InLoop(Inliner):
    """Here nothing can be left to XLA: one node that cannot be fused refuses the whole loop.

    Sums of at least `shortest_sum` terms that are only added up are moved out of every loop.
    """

    def __init__(
        self,
        invariants: Invariants,
        shortest_sum: int | None,
        depth: int = 1,
        enabled: Var | None = None,
    ) -> None:
        super().__init__(invariants.before.notes)
        self.invariants = invariants
        self.shortest_sum, self.depth, self.enabled = shortest_sum, depth, enabled

    def add(self, node: Node) -> tuple[Var, ...]:
        if function := written_out(node):
            return expand(self, node, function)
        if node.kind == "cond":
            return self._select_branch(node)
        if node.kind == "scan" and _is_short_and_stacks(node):
            return self._unroll(node)
        if node.kind in kinds.LOOPS:
            return read_loop(node, self, self._inner(node, self.enabled))[1]
        if self.invariants.hoist(node):
            return node.outputs
        # Only a branch asks for the platform, and it is refused if that matters to it.
        if node.kind != "platform_index" and (reason := support.objection(node, in_loop=True)):
            raise Refusal(reason, node)
        self.nodes.append(simplified(node))
        return node.outputs

    def read(self, loop: Node) -> Body:
        """Make this scope the body of a scan or a while loop. Its results get new arrays."""
        if reason := support.array_objection(loop):
            raise Refusal(reason)
        outputs = [like(var) for var in loop.outputs]
        body = self._scan(loop, outputs) if loop.kind == "scan" else self._while(loop, outputs)
        body.nodes = self.nodes
        self.invariants.remove_from(body)
        return body

    def _scan(self, scan: Node, outputs: list[Var]) -> Body:
        consts, inits, xs = _scan_operands(scan)
        length = scan.params["length"]
        if not isinstance(length, int) or not 1 < length < _MOST_STEPS:
            raise Refusal(f"its length is {length}")
        count, currents = Var((), I32), [like(var) for var in outputs[: len(inits)]]
        results = self._step(scan, consts, currents, xs, count)
        states = [State(*parts) for parts in zip(currents, inits, results, outputs, strict=False)]
        for state in states:
            self._count_by_step(state, count)
        stacked = dict(zip(outputs[len(inits) :], results[len(inits) :], strict=True))
        return Body(states, stacked, count, length, scan.params["reverse"])

    def _while(self, loop: Node, outputs: list[Var]) -> Body:
        first, second = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        inits, currents = loop.inputs[first + second :], [like(var) for var in outputs]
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
        if counter.shape or dtypes.kind(counter.dtype) not in ("signed", "unsigned"):
            return
        if not update or update.kind not in ("add", "sub"):
            return
        first, stride = update.inputs
        if update.kind == "add" and stride is counter:
            first, stride = stride, first
        if first is counter and stride.constant is not None:
            cast, covered = like(counter), like(counter)
            self.nodes += [
                Node("convert_element_type", (count,), (cast,)),
                Node("mul", (cast, stride), (covered,)),
                Node(update.kind, (state.init, covered), (counter,)),
            ]
            state.current = like(counter)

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
        if (platforms := cond.params.get("branches_platforms")) is not None:
            return tuple(self.inline(cond.params["branches"][_default(cond, platforms)], operands))
        branches = []
        for number, jaxpr in enumerate(cond.params["branches"]):
            taken, enabled = Var((), BOOL), Var((), BOOL)
            self.nodes.append(Node("eq", (which, constant(number, which.dtype)), (taken,)))
            self.nodes.append(Node("and", (taken, self.enabled or taken), (enabled,)))
            branch = self._inner(cond, enabled)
            branches.append(branch.inline(jaxpr, operands))
            self.nodes += branch.nodes
        outputs = []
        for out, cases in zip(cond.outputs, zip(*branches, strict=True), strict=True):
            if len(set(cases)) > 1:
                self.nodes.append(Node("select_n", (which, *cases), (out,), {}, cond.eqn))
            outputs.append(out if len(set(cases)) > 1 else cases[0])
        return tuple(outputs)

    def _inner(self, node: Node, enabled: Var | None) -> InLoop:
        if self.depth == limits.LOOP_DEPTH:
            raise Refusal(f"it is nested more than {limits.LOOP_DEPTH} deep", node)
        return InLoop(self.invariants, self.shortest_sum, self.depth + 1, enabled)


def _default(cond: Node, platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch for all platforms, if no other is for one that plans run on (`jnp.diag`)."""
    named = {name for names in platforms for name in names or ()}
    if None not in platforms or named & {"cpu", "cuda", "gpu"}:
        raise Refusal("its branch depends on the platform", cond)
    return platforms.index(None)


def _scan_operands(scan: Node) -> tuple[Sequence[Var], Sequence[Var], Sequence[Var]]:
    consts, carry = compat.scan_counts(scan.eqn.params)
    return scan.inputs[:consts], scan.inputs[consts : consts + carry], scan.inputs[consts + carry :]


def _is_short_and_stacks(scan: Node) -> bool:
    stacks = len(scan.outputs) > len(_scan_operands(scan)[1])
    short = scan.params["length"] in range(1, limits.UNROLLED_STEPS + 1)
    return stacks and short and support.array_objection(scan) is None
