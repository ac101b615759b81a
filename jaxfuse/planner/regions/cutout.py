"""Cuts a region out of a graph, and puts the nodes of a JAX function in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxfuse import compat
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.read.inline import Inliner, Notes
from jaxfuse.planner.read.loops import as_loop
from jaxfuse.planner.read.support import outside_loops
from jaxfuse.planner.refusal import Refusal
from jaxfuse.planner.regions.growth import Region, downstream

Arrays = dict[Var, Array]


@dataclass(frozen=True)
class Filling:
    """What would stand for a cutout. No loop makes one of its `results`, and no node reads one."""

    nodes: Sequence[Node]
    results: Sequence[Var]

    @property
    def loop(self) -> LoopNode:
        (loop,) = (node for node in self.nodes if isinstance(node, LoopNode))
        return loop

    def with_loop(self, mapped: LoopNode) -> "Filling":
        nodes = [mapped if isinstance(node, LoopNode) else node for node in self.nodes]
        return replace(self, nodes=nodes)


class Cutout:
    """The live nodes of a region, with the arrays that cross its border."""

    def __init__(self, region: Region, graph: Graph, platform: str) -> None:
        self.graph, self._platform = graph, platform
        inside = {*region.members, *region.totals}
        needs = lambda node: node.operands if node in inside else node.sources
        effectful = [node for node in graph.nodes if node.has_effects]
        roots = [*graph.outputs, *(var for node in effectful for var in node.sources)]
        live = {*effectful, *producers(roots, needs, lambda _: False)}
        self.members = [node for node in region.members if node in live]
        self.totals = [node for node in region.totals if node in live]
        self.others = [node for node in graph.nodes if node in live and node not in inside]
        wanted = dict.fromkeys([*graph.outputs, *(v for n in self.others for v in n.sources)])
        made = {var for node in self.members for var in node.outputs}
        self.operands = [*{v: None for n in self.members for v in n.operands if v not in made}]
        self.stored = [var for var in wanted if var in made]

    @property
    def results(self) -> list[Var]:
        return [*self.stored, *(node.output for node in self.totals)]

    def filling(self, function: Callable[[Arrays], list[Array]]) -> Filling:
        """`function` computes the results from the operands."""

        def traced(*arrays: Array) -> list[Array]:
            with jax.enable_x64():  # the members may have wide results and no wide operand
                return function(dict(zip(self.operands, arrays, strict=True)))

        scope = _Reader(Notes(self.graph.constants, self.graph.donated, self._platform))
        return Filling(scope.nodes, scope.call(self.members[-1].eqn, traced, self.operands))

    def filled(self, filling: Filling) -> Graph:
        # Defined anew and not replaced, since the mappings of later loops name these arrays.
        names = dict(zip(filling.results, self.results, strict=True))
        new = [
            replace(node, outputs=(names[node.output],)) if node.output in names else node
            for node in filling.nodes
        ]
        late = downstream({*new}, [*new, *self.others])
        before = [node for node in self.others if node not in late]
        return replace(self.graph, nodes=[*before, *new, *(n for n in self.others if n in late)])


def compute(node: Node, arrays: Arrays) -> None:
    """Adds the results of a member's own equation."""
    values = compat.rebind(node.eqn, [arrays[var] for var in node.operands])
    numbers = node.written if isinstance(node, LoopNode) else node.number_of
    for var, number in numbers.items():
        arrays[var] = checkpoint_name(values[number], "named") if var.is_named else values[number]


def refused(graph: Graph, seed: Node, found: Refusal) -> Graph:
    nodes = [replace(node, refusal=found) if node is seed else node for node in graph.nodes]
    return replace(graph, nodes=nodes)


class _Reader(Inliner):
    def add(self, node: Node) -> Sequence[Var]:
        if node.kind == "scan":
            self.nodes.append(as_loop(self, node))
        else:
            super().add(node)
            self.nodes.append(outside_loops(self.nodes.pop()))
        return node.outputs
