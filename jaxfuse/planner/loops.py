"""The stages that each loop goes through: analyse, rewrite, list mappings, rank."""

from dataclasses import replace

from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node
from jaxfuse.planner.mapping.cost import xla_time
from jaxfuse.planner.mapping.rank import Option, choose, options
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.read.support import outside_loops
from jaxfuse.planner.refusal import Refusal
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.versions import simplified, sunk_versions
from jaxfuse.planner.setting import Target


def map_loops(graph: Graph, target: Target) -> Graph:
    """The graph with each loop mapped, or left to XLA as it was written."""
    scope = Rewriter(Notes(dict(graph.constants), graph.donated))
    for node in graph.nodes:
        loop = scope.keep(node)
        if not isinstance(loop, LoopNode):
            continue
        scope.nodes.pop()
        match _best(loop, scope.notes, target):
            case Option(version=version) as best:
                scope.nodes += map(outside_loops, best.nodes())
                scope.replaced.update(zip(loop.outputs, version.results, strict=True))
            case Refusal() as found:
                scope.nodes.append(
                    Node(loop.kind, loop.operands, loop.outputs, loop.params, loop.eqn, found)
                )
    outputs = list(map(scope.now, graph.outputs))
    return replace(graph, nodes=scope.nodes, outputs=outputs, constants=scope.notes.constants)


def _best(loop: LoopNode, notes: Notes, target: Target) -> Option | Refusal:
    plain, gpu = simplified(loop, notes), target.gpu
    for node in plain.loop.operations():
        if node.refusal:
            return node.refusal.blaming(node.eqn)
    if target.refusal:
        return target.refusal
    facts = analyse(plain.loop)
    xla_us, versions = xla_time(plain.loop, facts, gpu), sunk_versions(plain, facts, notes)
    sunk = [found for each in versions for found in options(each, analyse(each.loop), gpu)]
    # A sum over lanes may be one over devices, which a kernel cannot wait for.
    if target.may_fall_back and any(found.estimate.us <= xla_us for found in sunk):
        return choose(sunk, xla_us)
    return choose([*options(plain, facts, gpu), *sunk], xla_us)
