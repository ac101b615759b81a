"""Gives each small factorization a region, with what works on its matrices lane by lane."""

import math
from collections.abc import Iterator, Sequence

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import (
    DECOMPOSED,
    FACTORIZATIONS,
    batch_dims,
    decomposition_of,
)
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.regions.cutout import refused
from jaxfuse.planner.regions.growth import Region, Room, alone, grown, largest_array
from jaxfuse.planner.regions.maps import with_map
from jaxfuse.planner.regions.ranking import Contest
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.setting import Target


def map_factorizations(graph: Graph, target: Target) -> Graph:
    """The graph with each small factorization in a map, or left to XLA with the reason."""
    done: set[Node] = set()
    tried: set[Node] = set()
    contest = Contest()
    for seed in (node for node in graph.nodes if node.kind in FACTORIZATIONS and node not in done):
        found = decomposition_of(seed)
        if callable(found) and contest.effort > limits.REGION_EFFORT:
            found = refusal(Cause.TOO_MANY_TO_COMPILE)
        elif callable(found) and not (found := target.refusal):
            for region in _proposals(seed, graph.nodes, tried, target.gpu):
                if mapped := with_map(region, graph, target, contest):
                    graph = mapped
                    done.update(region.members)
                    break
            else:
                found = refusal(Cause.LIBRARY_IS_FASTER)
        if isinstance(found, Refusal):
            graph = refused(graph, seed, found)
    return graph


def _proposals(seed: Node, nodes: Sequence[Node], tried: set[Node], gpu: Gpu) -> Iterator[Region]:
    """Ever smaller regions, since growth only guesses at the size of their code.

    The members of the last join `tried` if it is refused, so that each does not grow it again.
    """
    start = alone(seed, batch_dims(seed))
    members, own = start.members, largest_array(seed) // math.prod(start.batch)
    values = max(limits.REGION_VALUES, limits.REGION_GROWTH * own)
    for share in () if seed in tried else (1, 2):
        room = Room(_has_kernel_form, values, gpu.tuning.loop_code_budget // share)
        region = grown(start, nodes, room)
        if len(region.members) not in (1, len(members)):
            members = region.members
            yield region
    tried.update(members)
    yield start


def _has_kernel_form(node: Node) -> bool:
    if isinstance(node, LoopNode):
        # A long loop gains more from its own rewrites and teams than from a launch saved.
        is_short = 1 < (node.control.length or 0) <= limits.REGION_STEPS
        is_plain = not any(is_vote(op) or op.kind == kinds.TRAP for op in node.operations())
        return is_short and is_plain and node.is_as_written and not node.is_map
    if node.kind in DECOMPOSED and node.kind not in RULES:
        return bool(node.inputs) and callable(decomposition_of(node))
    return node.eqn is not None and (node.refusal is None or support.objection(node) is None)
