"""A *strand* is a region that can be computed in one sweep along an axis.

It has running results in one direction, the elementwise work on them, and totals along that axis.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read import support
from jaxfuse.planner.regions.growth import Region, Room, alone, following, grown
from jaxfuse.planner.rules import RULES, Family, family_of
from jaxfuse.planner.rules.reductions import Reduction, has_parts
from jaxfuse.planner.rules.running import RUNNING, Running

_CODE = 500  # instructions for each element. Any more work goes to the kernels around the strand


def is_running(node: Node) -> bool:
    """Whether it is a running result that a kernel can compute."""
    return node.kind in RUNNING and support.objection(node) is None


def is_pointwise(node: Node) -> bool:
    """Whether its equation does the same to arrays of any shape."""
    if family_of(node) is not Family.ARITHMETIC or node.eqn is None or kinds.is_random(node.kind):
        return False
    return bool(node.inputs) and node.inputs == node.operands


def instructions_in(members: Sequence[Node]) -> int:
    """For each element of a strand."""
    return sum(RULES[node.kind].cost(node) for node in members)


def without_late_ends(region: Region, seed: Node, nodes: Sequence[Node]) -> Region:
    """Less the reshapes that only later work uses, and the running results: they can join that."""
    inside = set(region.members)
    used = {var.node for node in inside for var in node.sources}
    later = (node for node in nodes if node not in inside and is_pointwise(node))
    ends = {var.node for node in later for var in node.inputs} - used - {seed}
    late = {n for n in inside if n in ends and (is_running(n) or family_of(n) is Family.RESHAPE)}
    return replace(region, members=[node for node in region.members if node not in late])


def strand_from(seed: Node, nodes: Sequence[Node]) -> Region:
    """What leads up to its running results stays outside, and is inlined as any operand is."""
    first, shape = Running(seed), seed.output.shape

    def admits(node: Node) -> bool:
        if not (is_pointwise(node) or is_running(node)) or node.output.shape != shape:
            return False
        return node.kind not in RUNNING or node.params == seed.params

    start = alone(seed, [d for d in range(len(shape)) if d != first.axis])
    region = grown(start, nodes, Room(admits, code=_CODE * first.length, is_anchor=is_running))
    region = without_late_ends(region, seed, nodes)
    inside = following(set(filter(is_running, region.members)), set(region.members), nodes)
    totals = (node for node in nodes if has_parts(node) and node.inputs[0].node in inside)
    return replace(
        region,
        members=[node for node in region.members if node in inside],
        totals=[node for node in totals if first.axis in Reduction(node).dims],
    )
