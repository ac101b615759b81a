"""Follows the batch of a factorization through other nodes, forwards and backwards.

This only proposes lanes. Whether a thread can really do without the others is the mapping's test.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from jaxfuse.ir.affine import Axis, Position, along
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read.decompositions import DECOMPOSED, batch_dims
from jaxfuse.planner.rules import RULES, Family
from jaxfuse.planner.rules.probe import asked_by
from jaxfuse.planner.rules.reductions import Reduction
from jaxfuse.planner.rules.table import Element
from jaxfuse.planner.rules.values import Values

Lanes = Mapping[Var, Mapping[int, int]]
"""For each array, those of its dimensions that are lanes, each with its place in the batch."""

_Dim = tuple[Var, int]  # one dimension of one array


def lanes_through(node: Node, known: Lanes) -> Lanes | None:
    """The lanes of all a node's arrays, given those of some. None if it mixes lanes."""
    flow = _Flow(node)
    arrays = (*node.inputs, *node.outputs)
    stack = [((var, d), lane) for var in arrays for d, lane in known.get(var, {}).items()]
    found: dict[Var, dict[int, int]] = {}
    while stack:
        (var, d), lane = stack.pop()
        dims = found.setdefault(var, {})
        if dims.get(d) != lane:
            if (var, d) in flow.mixed or d in dims or lane in dims.values():
                return None
            dims[d] = lane
            stack += ((linked, lane) for linked in flow.links[var, d])
    return found


class _Flow:
    """The dimensions that a node always reads at the index that it writes, and the others."""

    def __init__(self, node: Node) -> None:
        self.links: dict[_Dim, list[_Dim]] = defaultdict(list)
        self.mixed: set[_Dim] = set()
        self._visit(node)

    def _visit(self, node: Node) -> None:
        if isinstance(node, LoopNode):
            self._loop(node)
        elif node.kind in DECOMPOSED:
            batch = batch_dims(node)
            for var in (*node.inputs, *node.outputs):
                self._pair(var, node.output, batch)
                self.mixed |= {(var, d) for d in range(len(var.shape)) if d not in batch}
        else:
            for out in node.outputs:
                self._follow(node, out)

    def _loop(self, loop: LoopNode) -> None:
        for node in loop.body:
            self._visit(node)
        for carry in loop.carries:
            for var in (carry.init, carry.next, carry.final, *loop.control.tests):
                self._pair(var, carry.current, range(len(var.shape)))
        for y in loop.ys:
            self.mixed.add((y.whole, 0))
            for d in range(len(y.element.shape)):
                self._link((y.element, d), (y.whole, d + 1))

    def _follow(self, node: Node, out: Var) -> None:
        own = {along(Axis(n)): d for d, n in enumerate(out.shape) if n > 1}
        coordinates = iter(own)
        generic = tuple(next(coordinates) if n > 1 else along(Axis(1)) for n in out.shape)
        for var, position in asked_for(node, out, generic):
            for d, coordinate in enumerate(position):
                if coordinate in own and out.shape[own[coordinate]] == var.shape[d]:
                    self._link((var, d), (out, own[coordinate]))
                else:
                    self.mixed.add((var, d))

    def _pair(self, first: Var, second: Var, dims: Iterable[int]) -> None:
        for d in dims:
            self._link((first, d), (second, d))

    def _link(self, first: _Dim, second: _Dim) -> None:
        self.links[first].append(second)
        self.links[second].append(first)


def asked_for(node: Node, out: Var, position: Position) -> list[Element]:
    rule = RULES[node.kind]
    if rule.family is Family.REDUCTION:
        reduction = Reduction(node)
        return reduction.elements(position, tuple(along(Axis(n)) for n in reduction.extents))
    asked, _ = asked_by(rule.element(Values(), node, out, position))
    return asked
