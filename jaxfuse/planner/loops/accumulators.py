"""Moves sums across lanes out of a loop.

The cotangent of a parameter that lanes share is carried as `total + f(v)`, where `f` sums over the
lanes on every step. As `f` is linear, each lane can add up its own `v` instead, and `f` is applied
once, after the loop. What `f` does differently on each step, it does to each lane's term.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import F32
from jaxfuse.planner.graph.nodes import Node, Var, constant, producers
from jaxfuse.planner.loops.body import Body, State, is_as_written, like, reduced_dims, terms_of
from jaxfuse.planner.read.inline import Inliner

_ADDITIONS = frozenset(["add", "add_any", "sub", "identity"])  # the last adds nothing
_VIEWS = frozenset(["reshape", "squeeze", "transpose", "broadcast_in_dim", "rev"])
_CUTS = frozenset(["slice", "pad", "concatenate", "stack"])
_COMPLEX_PARTS = frozenset(["real", "imag", "conj", "complex"])
_LINEAR = _ADDITIONS | _VIEWS | _CUTS | _COMPLEX_PARTS | {"neg", "reduce_sum", "pvary"}
_INEXACT = dtypes.of_kind("float", "complex")
_NUMBERS = _INEXACT | dtypes.of_kind("signed", "unsigned")


def move_sums(body: Body, scope: Inliner, after: Inliner, shortest: int) -> dict[Var, Var]:
    """Rewrite `body`, whose nodes `scope` collects, unless its sums have under `shortest` terms.

    Returns the final values that the loop has lost, each with the array of `after` to replace it.
    """
    if body.predicate and body.predicate.shape:  # lanes that stop apart have no sum in common
        return {}
    return _Accumulators(body, scope, after, shortest).move()


class _Accumulators:
    def __init__(self, body: Body, scope: Inliner, after: Inliner, shortest: int) -> None:
        self.body, self.scope, self.after, self.shortest = body, scope, after, shortest
        self.nodes = body.live_nodes()
        self.inside = set(self.nodes)
        self.uses = Counter([*body.results, *(var for node in self.nodes for var in node.inputs)])
        self.changing = {body.count, *(state.current for state in body.states)}
        self.hides_sum: set[Var] = set()  # linear in a long sum, or in a total
        self.totals: dict[Var, Var] = {}  # the sum of an array over all steps, after the loop
        for node in self.nodes:
            if node.kind == "loop" or self.changing.intersection(node.inputs):
                self.changing.update(node.outputs)
                if self._is_long_sum(node) or self._hidden_inputs(node):
                    self.hides_sum.update(node.outputs)

    def move(self) -> dict[Var, Var]:
        moved = {}
        for state in list(self.body.states):
            if state.next in self.hides_sum and (partial_totals := self._only_adds(state)):
                self.body.states.remove(state)
                self.hides_sum.update(partial_totals)
                self.totals[state.current] = state.init
                for node in list(producers([state.next], lambda n: n.inputs, self._stays_inside)):
                    inputs = [self._outside(var, node) for var in node.inputs]
                    self.totals.update(self._copy(node, inputs))
                moved[state.final] = self.totals[state.next]
        return moved

    # ---- What is linear ----

    def _only_adds(self, state: State) -> list[Var]:
        """The values that a carry takes in a step, if it is a total that nothing looks at."""
        totals = [state.current]
        while self.uses[total := totals[-1]] == 1:
            if total is state.next:
                return totals
            user = next((node for node in self.nodes if total in node.inputs), None)
            if user is None or user.kind not in _ADDITIONS or user.output.shape != total.shape:
                break
            if user.eqn is None or (user.kind == "sub" and user.inputs[1] is total):
                break
            totals.append(user.output)
        return []

    def _is_long_sum(self, node: Node) -> bool:
        if node.kind not in ("reduce_sum", "dot_general") or node.output.dtype not in _NUMBERS:
            return False
        return terms_of(node) >= self.shortest

    def _linear_inputs(self, node: Node) -> Sequence[Var]:
        """The inputs that a node is linear in, all together, while the others stay as they are."""
        if node.kind == "select_n" and node.eqn:
            return node.inputs[1:]
        if not is_as_written(node) or any(var.dtype not in _NUMBERS for var in node.inputs):
            return ()
        if node.kind in _LINEAR:
            return node.inputs
        if node.kind == "mul":
            hidden = [var for var in node.inputs if var in self.hides_sum]
            return hidden if len(hidden) == 1 else ()
        exact = any(var.dtype not in _INEXACT for var in (*node.inputs, *node.outputs))
        if node.kind in ("div", "convert_element_type") and not exact:
            return () if self.hides_sum.intersection(node.inputs[1:]) else node.inputs[:1]
        return ()

    def _hidden_inputs(self, node: Node) -> list[Var]:
        return [var for var in self._linear_inputs(node) if var in self.hides_sum]

    def _commutes(self, node: Node) -> bool:
        """Whether a node can wait until after the loop. A 16-bit total might overflow by then."""
        if node.kind in _ADDITIONS:
            return True
        if node.kind in ("dot_general", "select_n"):
            return False
        linear = self._linear_inputs(node)
        factors = [var for var in node.inputs if var not in linear]
        if self.body.predicate and not all(map(_keeps_zero, factors)):
            return False  # the loop may run no step, and 0 / 0 is not 0
        return (
            not any(dtypes.is_narrow(var.dtype) for var in (*node.inputs, *node.outputs))
            and self.changing.isdisjoint(factors)
            and all(map(is_as_written, self._makers(factors)))
        )

    def _stays_inside(self, var: Var) -> bool:
        return var in self.totals or var not in self.hides_sum or not self._commutes(_maker(var))

    # ---- After the loop ----

    def _outside(self, var: Var, user: Node) -> Var:
        """What a node takes for an input once it has moved: a total, or a factor as it was."""
        if var not in self._linear_inputs(user):
            copies: dict[Var, Var] = {}
            for node in self._makers([var]):
                copies |= self._copy(node, [copies.get(v, v) for v in node.inputs])
            return copies.get(var, var)
        if var not in self.totals:
            sums = [self._accumulated(terms) for terms in self._terms(var)]
            self.totals[var] = self.after.call(partial(_add_up, var), *sums)
        return self.totals[var]

    def _makers(self, arrays: Sequence[Var]) -> Iterator[Node]:
        return producers(arrays, lambda node: node.inputs, lambda var: var.node not in self.inside)

    def _copy(self, node: Node, inputs: Sequence[Var]) -> dict[Var, Var]:
        outputs = tuple(map(like, node.outputs))
        copy = Node(node.primitive, tuple(inputs), outputs, node.eqn.params, node.eqn)
        return dict(zip(node.outputs, self.after.add(copy), strict=True))

    # ---- In the loop ----

    def _terms(self, var: Var) -> list[Var]:
        """Arrays with more leading dimensions than `var`, which it is the sum of, and over."""
        if var not in self.hides_sum:
            return [var]
        node = _maker(var)
        if node.kind == "dot_general":
            return [self.scope.call(partial(_products, node), *node.inputs)]
        linear = self._linear_inputs(node)
        factors = [source for source in node.inputs if source not in linear]
        return [
            self.scope.call(partial(_on_each_term, node, source, linear), terms, *factors)
            for source in dict.fromkeys(linear)
            if source.constant != 0
            for terms in self._terms(source)
        ]

    def _accumulated(self, terms: Var) -> Var:
        """Carry the sum of `terms` over the steps, as floats of at least 32 bits."""
        dtype = _at_least_32_bits(terms.dtype)
        wide = self.scope.call(lambda x: x.astype(dtype), terms)
        current, following, final = like(wide), like(wide), like(wide)
        self.scope.nodes.append(Node("add", (current, wide), (following,)))
        self.body.states.append(State(current, constant(0, dtype, wide.shape), following, final))
        return final


def _maker(var: Var) -> Node:
    assert var.node is not None
    return var.node


def _keeps_zero(factor: Var) -> bool:
    return factor.constant is not None and bool(np.isfinite(factor.constant) and factor.constant)


def _at_least_32_bits(dtype: np.dtype) -> np.dtype:
    return F32 if dtypes.is_narrow(dtype) else dtype


def _may_round(cast: Node) -> bool:
    before, after = cast.inputs[0].dtype, cast.output.dtype
    return dtypes.kind(before) == dtypes.kind(after) and after.itemsize <= before.itemsize


def _products(dot: Node, left: Array, right: Array) -> Array:
    """The terms of a matrix product."""
    summed, batch = dot.params["dimension_numbers"]
    kept = (*summed[0], *batch[0]), (*summed[1], *batch[1])
    return lax.dot_general(left, right, (((), ()), kept), preferred_element_type=dot.output.dtype)


def _on_each_term(
    node: Node, source: Var, linear: Sequence[Var], terms: Array, *factors: Array
) -> Array:
    """A linear node of the terms of one input, with zeros for the other linear inputs."""

    def on_one(term: Array) -> Array:
        if node.kind == "reduce_sum":
            return jnp.moveaxis(term, reduced_dims(node), range(len(reduced_dims(node))))
        if node.kind == "convert_element_type" and _may_round(node):
            # Terms that cancel would each lose more to the cast than their sum does.
            return term.astype(_at_least_32_bits(term.dtype))
        given = (x.astype(term.dtype) if x.dtype == source.dtype else x for x in factors)
        own = {var: jnp.zeros_like(var.aval, term.dtype) for var in linear if var is not source}
        own[source] = term
        operands = [own[var] if var in own else next(given) for var in node.inputs]
        if node.kind == "select_n":
            return lax.select_n(*operands)
        return compat.rebind(node.eqn, operands)[0]

    on_all: Callable[[Array], Array] = on_one
    for _ in range(terms.ndim - len(source.shape)):
        on_all = jax.vmap(on_all)
    return on_all(terms)


def _add_up(result: Var, *sums: Array) -> Array:
    totals = [lax.reduce_sum(x, range(x.ndim - len(result.shape))) for x in sums]
    widest = np.result_type(*(total.dtype for total in totals))
    return reduce(lax.add, (total.astype(widest) for total in totals)).astype(result.dtype)
