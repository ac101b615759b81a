"""Runs each region as a map of one step, which gets its phases and its rank as any loop does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfuse import compat
from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.analyse.axes import Dimension, Dimensions
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.mapping.cost import xla_time
from jaxfuse.planner.mapping.rank import Option, choose
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.read.decompositions import FACTORIZATIONS, decomposition_of
from jaxfuse.planner.read.inline import Inliner, Notes
from jaxfuse.planner.read.loops import as_loop
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.regions.growth import Region, alone, dependents, grown
from jaxfuse.planner.regions.lanes import lanes_through
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.setting import Target


def map_regions(graph: Graph, target: Target) -> Graph:
    """The graph with each small factorization in a map, or left to XLA with the reason."""
    nodes, gpu = graph.nodes, target.gpu
    notes = Notes(dict(graph.constants), graph.donated, target.platform)
    done: set[Node] = set()
    tried: set[Node] = set()
    for seed in (node for node in graph.nodes if node.kind in FACTORIZATIONS and node not in done):
        found = decomposition_of(seed)
        if callable(found) and not (found := target.refusal):
            for region in _proposals(seed, nodes, tried, gpu):
                if mapped := _with_map(region, nodes, graph.outputs, notes, gpu):
                    nodes = mapped
                    done.update(region.members)
                    break
            else:
                found = refusal(Cause.LIBRARY_IS_FASTER)
        if isinstance(found, Refusal):
            nodes = [replace(node, refusal=found) if node is seed else node for node in nodes]
    return replace(graph, nodes=nodes, constants=notes.constants)


def _proposals(seed: Node, nodes: Sequence[Node], tried: set[Node], gpu: Gpu) -> Iterator[Region]:
    """Ever smaller regions, since growth only guesses at the size of their code.

    The members of the last join `tried` if it is refused, so that each does not grow it again.
    """
    members: Sequence[Node] = [seed]
    for share in () if seed in tried else (1, 2):
        region = grown(seed, nodes, gpu.tuning.loop_code_budget // share)
        if len(region.members) not in (1, len(members)):
            members = region.members
            yield region
    tried.update(members)
    yield alone(seed)


def _with_map(
    region: Region, nodes: list[Node], outputs: Sequence[Var], notes: Notes, gpu: Gpu
) -> list[Node] | None:
    """The nodes with a map in the place of the region's, unless XLA would be faster."""
    inside = set(region.members)
    needs = lambda node: node.operands if node in inside else node.sources
    effectful = [node for node in nodes if node.has_effects]
    roots = [*outputs, *(var for node in effectful for var in node.sources)]
    live = {*effectful, *producers(roots, needs, lambda _: False)}
    members = [node for node in region.members if node in live]
    others = [node for node in nodes if node in live and node not in inside]
    wanted = dict.fromkeys([*outputs, *(var for node in others for var in node.sources)])
    results = [var for var in wanted if var.node in inside]
    if not results:
        return None
    scope = _Reader(notes)
    scope.read(members, results)
    loop, *squeezes = scope.nodes
    assert isinstance(loop, LoopNode)
    if not (mapped := _mapped(loop, region, results, gpu)):
        return None
    # Defined anew and not replaced, since the mappings of later loops name these arrays.
    ends = [replace(node, outputs=(var,)) for node, var in zip(squeezes, results, strict=True)]
    late = dependents({*ends}, [*ends, *others])
    return [*(n for n in others if n not in late), mapped, *ends, *(n for n in others if n in late)]


class _Reader(Inliner):
    def read(self, members: Sequence[Node], results: Sequence[Var]) -> None:
        """Adds a map of the members' own equations, and then a view of it for each result.

        XLA can so run the map too, where the shardings do not suit its kernel.
        """
        made = {var for node in members for var in node.outputs}
        operands = list(dict.fromkeys(v for n in members for v in n.operands if v not in made))

        def step(arrays: dict[Var, Any]) -> list[Array]:
            for node in members:
                values = compat.rebind(node.eqn, [arrays[var] for var in node.operands])
                numbers = node.written if isinstance(node, LoopNode) else node.number_of
                for var, number in numbers.items():
                    value = values[number]
                    arrays[var] = checkpoint_name(value, "named") if var.is_named else value
            return [arrays[var] for var in results]

        def as_map(*arrays: Array) -> list[Array]:
            with jax.enable_x64():  # the members may have wide results and no wide operand
                _, ys = lax.scan(lambda *_: ((), step(dict(zip(operands, arrays)))), (), length=1)
                return [lax.squeeze(y, [0]) for y in ys]

        self.call(members[-1].eqn, as_map, operands)

    def add(self, node: Node) -> Sequence[Var]:
        if node.kind != "scan":
            return super().add(node)
        self.nodes.append(as_loop(self, node))
        return node.outputs


def _mapped(loop: LoopNode, region: Region, results: Sequence[Var], gpu: Gpu) -> Node | None:
    if any(node.refusal or node.kind == kinds.TRAP for node in loop.operations()):
        return None
    if (dimensions := _dimensions(loop, region, results)) is None:
        return None
    facts = replace(analyse(loop), dimensions=dimensions)
    xla_us = xla_time(loop, facts, gpu)
    listed = list(Search(gpu, xla_us).options(Version((loop,), loop, loop.outputs), facts))
    best = choose(listed, xla_us)
    return best.mapped(listed, xla_us).loop if isinstance(best, Option) else None


def _dimensions(loop: LoopNode, region: Region, results: Sequence[Var]) -> Dimensions | None:
    """Only the batch is made of lanes. A thread for each column would factor the matrix again."""
    known = {var: region.lanes.get(var, {}) for var in loop.inputs}
    for y, var in zip(loop.ys, results, strict=True):
        known[y.whole] = {d + 1: lane for d, lane in region.lanes.get(var, {}).items()}
    if (lanes := lanes_through(loop, known)) is None:
        return None
    batch = [Dimension(extent) for extent in region.batch]

    def dimension(var: Var, d: int) -> Dimension:
        lane = lanes.get(var, {}).get(d)
        return Dimension(var.shape[d], exchanged_by=loop) if lane is None else batch[lane]

    return {
        var: {d: dimension(var, d) for d, n in enumerate(var.shape) if n > 1}
        for each in loop.nest()
        for var in (*each.defined, *each.outputs)
    }
