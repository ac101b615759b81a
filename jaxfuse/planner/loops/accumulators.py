"""Moves sums across lanes out of a scan.

The cotangent of a parameter that lanes share is carried as `total + f(v)`, where `f` sums over the
lanes on every step. As `f` is linear and the same on every step, each lane can add up its own `v`
instead, and `f` is applied once, after the loop.
"""

import math
from collections import Counter
from functools import partial

from jax import lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import F32
from jaxfuse.planner import support
from jaxfuse.planner.graph import Node, Var, constant, producers
from jaxfuse.planner.inline import Inliner, simplified
from jaxfuse.planner.loops.body import Body, InLoop, State

_ADDITIONS = ("add", "add_any")
_LINEAR = frozenset(
    ["add", "add_any", "sub", "neg", "reduce_sum", "identity", "reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "pad", "concatenate", "stack", "rev", "pvary", "convert_element_type"]
)


class _AfterLoop(Inliner):
    def add(self, node: Node) -> tuple[Var, ...]:
        node.reason = support.objection(node, in_loop=False)
        self.nodes.append(simplified(node))
        return node.outputs


class Accumulators:
    """Rewrites `body`, whose nodes `scope` collects. Sums of under `shortest` terms stay."""

    def __init__(self, body: Body, scope: InLoop, shortest: int) -> None:
        self.body, self.scope, self.shortest = body, scope, shortest
        self.after = _AfterLoop(scope.notes)
        self.inside = set(body.nodes)
        self.changing = {body.count, *(state.current for state in body.states)}
        self.hides_sum: set[Var] = set()
        self.outside: dict[Var, Var] = {}  # an invariant's copy, or the sum of what changes
        for node in producers(body.results, lambda n: n.inputs, self._is_outer):
            if node.kind == "loop" or self.changing.intersection(node.inputs):
                self.changing.update(node.outputs)
                summed = self._linear_inputs(node)
                if self._is_long_sum(node) or self.hides_sum.intersection(summed):
                    self.hides_sum.update(node.outputs)

    def move_sums(self) -> list[Node]:
        """Returns the nodes to run after the loop, which make the final values that it lost."""
        uses = Counter([*self.body.results, *(v for node in self.inside for v in node.inputs)])
        for state in list(self.body.states):
            if state.next in self.hides_sum and self._only_adds(state, uses):
                self.body.states.remove(state)
                self.outside[state.current] = state.init
                for node in producers([state.next], self._summed_first, self._stays_inside):
                    self._sum_over_steps(node)
                Node("duplicate", (self.outside[state.next],), (state.final,))
                assert state.final.node is not None
                self.after.nodes.append(state.final.node)
        return self.after.nodes

    def _only_adds(self, state: State, uses: Counter[Var]) -> bool:
        """Whether the carry is a total that nothing in the loop looks at."""
        total = state.current
        while total is not state.next and uses[total] == 1:
            user = next((node for node in self.inside if total in node.inputs), None)
            if user is None or user.kind not in _ADDITIONS or user.output.shape != total.shape:
                return False
            total = user.output
            self.hides_sum.add(total)
        return total is state.next and uses[total] == 1

    def _is_outer(self, var: Var) -> bool:
        return var.node not in self.inside

    def _stays_inside(self, var: Var) -> bool:
        return var not in self.hides_sum or var in self.outside

    def _summed_first(self, node: Node) -> list[Var]:
        return [] if node.kind == "dot_general" else self._linear_inputs(node)

    def _linear_inputs(self, node: Node) -> list[Var]:
        """The inputs that a node is linear in, all others being the same on every step."""
        if node.eqn is None or any(
            dtypes.kind(v.dtype) != "float" for v in (*node.inputs, *node.outputs)
        ):
            return []
        if node.kind in _LINEAR:
            return (
                list(node.inputs) if node.kind == node.primitive or node.kind == "identity" else []
            )
        changing = [var for var in node.inputs if var in self.changing]
        scales = node.kind == "mul" or (node.kind == "div" and changing == [node.inputs[0]])
        return changing if scales and len(changing) == 1 and self._can_copy(node) else []

    def _can_copy(self, node: Node) -> bool:
        invariants = [var for var in node.inputs if var not in self.changing]
        copied = producers(invariants, lambda n: n.inputs, self._is_outer)
        return all(n.eqn is not None and n.primitive not in ("cond", "scan") for n in copied)

    def _is_long_sum(self, node: Node) -> bool:
        if node.kind not in ("reduce_sum", "dot_general"):
            return False
        dims = node.params.get("axes") or node.params["dimension_numbers"][0][0]
        length = math.prod(node.inputs[0].shape[d] for d in dims)
        return length >= self.shortest and dtypes.kind(node.output.dtype) == "float"

    def _sum_over_steps(self, node: Node) -> None:
        if node.kind == "dot_general":
            (left, right), (left_batch, right_batch) = node.params["dimension_numbers"]
            unsummed = partial(
                lax.dot_general,
                dimension_numbers=(((), ()), ((*left, *left_batch), (*right, *right_batch))),
                preferred_element_type=node.output.dtype,
            )
            total = self._accumulated(self.scope.call(unsummed, *node.inputs))
            leading = partial(lax.reduce_sum, axes=tuple(range(len(left))))
            self.outside[node.output] = self.after.call(leading, total)
            return
        linear = self._linear_inputs(node)
        for var in node.inputs:
            if var in linear and var not in self.outside:
                self.outside[var] = self._accumulated(var)
        self._copy(
            node,
            [self.outside[v] if v in linear else self._invariant(v) for v in node.inputs],
            self.outside,
        )

    def _invariant(self, var: Var) -> Var:
        copies: dict[Var, Var] = {}
        for node in producers([var], lambda n: n.inputs, self._is_outer):
            self._copy(node, [copies.get(v, v) for v in node.inputs], copies)
        return copies.get(var, var)

    def _copy(self, node: Node, inputs: list[Var], copies: dict[Var, Var]) -> None:
        outputs = tuple(Var(var.shape, var.dtype, var.aval) for var in node.outputs)
        self.after.add(Node(node.primitive, tuple(inputs), outputs, node.eqn.params, node.eqn))
        copies.update(zip(node.outputs, outputs, strict=True))

    def _accumulated(self, term: Var) -> Var:
        """Carry the sum of `term` over the steps, in at least 32 bits."""
        dtype = F32 if term.dtype.itemsize < 4 else term.dtype
        wide = self.scope.call(lambda x: x.astype(dtype), term)
        current, following, final = (Var(term.shape, dtype, wide.aval) for _ in range(3))
        self.scope.nodes.append(Node("add", (current, wide), (following,)))
        self.body.states.append(State(current, constant(0, dtype, term.shape), following, final))
        return self.after.call(lambda x: x.astype(term.dtype), final)
