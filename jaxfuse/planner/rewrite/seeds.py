"""Gives a key that is made of a float's bits the float that XLA would have computed.

A simulation may fold its time, `span * (step / steps)`, into its key, and a last bit then changes
all of its noise. XLA multiplies by the reciprocal of a literal divisor, and may join the literal
factors that follow. A *shadow* of the time does so too. Only the key reads it, so that the time
still ties with an equal expression anywhere else.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from jax import Array

from jaxfuse import compat
from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner.analyse.dependence import diverging_in, live_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, producers, unspread
from jaxfuse.planner.read.folding import value_of
from jaxfuse.planner.rewrite.rewriter import Rewriter

Scaled = tuple[Var, np.floating]  # an array and its factor


def shadow_seeds(scope: Rewriter, loop: LoopNode) -> None:
    operations = list(loop.operations())
    keys = (node for node in operations if node.kind in ("random_fold_in", "random_seed"))
    seeds = live_in(loop, (node.inputs[-1] for node in keys))
    readers = {n for n in operations if n.kind == "bitcast_convert_type" and n.output in seeds}
    behind = live_in(loop, (node.inputs[0] for node in readers))
    floats = {var for var in behind if var.dtype in (F32, F64)}
    divisions = (node for node in operations if node.kind == "div" and node.output in floats)
    if quotients := {node.output: found for node in divisions if (found := _by_reciprocal(node))}:
        shadowed = floats & diverging_in(loop, quotients, in_lockstep=False)
        _Shadows(readers, shadowed, quotients).add_loop(scope, loop)
    else:
        scope.keep(loop)


@dataclass
class _Shadows:
    readers: set[Node]
    shadowed: set[Var]
    scaled: dict[Var, Scaled]
    shadows: dict[Var, Var] = field(default_factory=dict)

    def add_loop(self, scope: Rewriter, loop: LoopNode) -> None:
        carries, body = [c for c in loop.carries if c.current in self.shadowed], scope.inner()
        self.shadows |= {carry.current: carry.current.like() for carry in carries}
        for node in loop.body:
            if isinstance(node, LoopNode):
                self.add_loop(body, node)
            elif node in self.readers:
                body.replaced[node.output] = self._add_on_shadows(body, node)
            else:
                body.keep(node)
                if len(node.outputs) == 1 and node.output in self.shadowed:
                    self.shadows[node.output] = self._add_shadow(body, node)
        of = partial(self._shadow_of, scope)
        added = {c: Carried(of(c.init), of(c.current), of(c.next), c.final.like()) for c in carries}
        scope.add_loop(loop, body.nodes, [*loop.carries, *added.values()])
        self.shadows |= {carry.final: shadow.final for carry, shadow in added.items()}

    def _add_shadow(self, body: Rewriter, node: Node) -> Var:
        if node.kind == kinds.TRAP:
            return self._shadow_of(body, node.inputs[0])
        if not (found := self.scaled.get(node.output) or self._joined(node)):
            return self._add_on_shadows(body, node)
        array, factor = self.scaled[node.output] = found
        return body.call(node.eqn, partial(_times, factor), [self._shadow_of(body, array)])[0]

    def _joined(self, node: Node) -> Scaled | None:
        """Every XLA drops a factor of one, and the product before it may then become an FMA."""
        for product, other in (node.inputs, node.inputs[::-1]) if node.kind == "mul" else ():
            value = _literal(other, beside=product) if product in self.scaled else None
            if value is not None and (compat.XLA_JOINS_FACTORS or value == 1):
                array, factor = self.scaled[product]
                with np.errstate(all="ignore"):
                    return array, factor * value
        return None

    def _add_on_shadows(self, body: Rewriter, node: Node) -> Var:
        of = partial(self._shadow_of, body)
        inputs, operands = (tuple(map(of, arrays)) for arrays in (node.inputs, node.operands))
        outputs = (node.output.like(),)
        body.nodes.append(replace(node, inputs=inputs, operands=operands, outputs=outputs))
        return outputs[0]

    def _shadow_of(self, scope: Rewriter, var: Var) -> Var:
        return scope.now(self.shadows.get(var, var))


def _by_reciprocal(division: Node) -> Scaled | None:
    dividend, divisor = division.inputs
    value = _literal(divisor, beside=dividend)
    with np.errstate(all="ignore"):
        return None if value is None else (dividend, np.reciprocal(value))


def _literal(var: Var, beside: Var) -> np.floating | None:
    """The value of an operand that XLA folds: it leaves iotas and random numbers alone."""
    scalar = unspread(var)
    value = None if scalar.shape or var.shape not in ((), beside.shape) else value_of(scalar)
    if not isinstance(value, np.floating):
        return None
    nodes = producers([scalar], lambda node: node.inputs, lambda _: False)
    is_left_alone = lambda node: kinds.is_random(node.kind) or node.outputs[0].shape
    return None if any(map(is_left_alone, nodes)) else value


def _times(factor: np.floating, array: Array) -> list[Array]:
    return [array * factor]
