"""Applies once, after a loop, the linear function that lies between some sums and their total.

A body that computes with `softmax(logits)`, `w * mask` or `concatenate([a, b])` has one in its
gradient. If it is the same on every step, it can be applied to the sums over all steps.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import jax
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.uses import linear_in, linear_part
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.shares import Shares, shares_of
from jaxfuse.planner.rewrite.widening import wide


@dataclass(frozen=True)
class Deferred:
    """With no nodes it is the identity, of the total's next value."""

    total: Carried
    nodes: Mapping[Node, Sequence[int]] = field(default_factory=dict)  # with their linear inputs

    @property
    def summed(self) -> list[Var]:
        """The arrays that it is a function of."""
        return self._operands(linear=True) if self.nodes else [self.total.next]

    @property
    def factors(self) -> list[Var]:
        return self._operands(linear=False)

    @property
    def needs_recheck(self) -> bool:
        """A sum could overflow while it waits for its factor."""
        return bool(self.factors) and dtypes.kind(self.total.final.dtype) == "float"

    def final(self, scope: Rewriter, loop: LoopNode, sums: Mapping[Var, Var]) -> Var:
        """Adds the nodes of the total's final value. `sums` may leave out arrays of zeros."""
        total, factors = self.total, self.factors

        def finish(init: Array, *arrays: Array) -> list[Array]:
            with jax.enable_x64():
                shares: dict[Var, Shares] = {total.current: {}}
                shares |= {var: {(): wide(x)} for var, x in zip(sums, arrays, strict=False)}
                whole = dict(zip(factors, arrays[len(sums) :], strict=True))
                for node, linear in self.nodes.items():
                    shares |= shares_of(node, linear, (), shares, whole)
                added = shares[total.next][()]
                result = added if constant_in(total.init) == 0 else lax.add(wide(init), added)
                return [lax.convert_element_type(result, init.dtype)]

        return scope.call(loop.eqn, finish, [total.init, *sums.values(), *factors])[0]

    def _operands(self, linear: bool) -> list[Var]:
        found = (
            var
            for node, positions in self.nodes.items()
            for n, var in enumerate(node.inputs)
            if (n in positions) == linear
        )
        outer = (var for var in found if var.node not in self.nodes)
        return list(dict.fromkeys(var for var in outer if var is not self.total.current))


def deferred(loop: LoopNode, total: Carried, has_sum: Set[Var], late: Set[Var]) -> Deferred:
    """The nodes of the `late` arrays, or none unless they are one linear function on all steps."""
    lengths = dict.fromkeys(has_sum, 1)
    nodes = (node for node in loop.makers([total.next]) if node.output in late)
    found = linear_part(total.next, {node: linear_in(node, lengths) for node in nodes})
    for node, linear in found.items():
        factors = (var for n, var in enumerate(node.inputs) if n not in linear)
        if not linear or not loop.defined.isdisjoint(factors):
            return Deferred(total)
    return Deferred(total, found)
