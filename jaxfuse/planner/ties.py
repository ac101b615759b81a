"""Keeps a value that decides a tie from being computed both by a kernel and by XLA.

The gradient of a maximum asks where `y == max(y)`, and `y` is often recomputed for that. Kernels
agree with each other bit for bit, but XLA rounds in its own way. If one of them found the maximum
and the other compared with it, no element would match and the gradient would silently be zero.
"""

from collections.abc import Iterator

from jaxfuse.ir import dtypes
from jaxfuse.planner import kinds
from jaxfuse.planner.graph import Graph, Node
from jaxfuse.planner.partition import Partition, Unit
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.support import wanted_from
from jaxfuse.planner.tasks import Kind

_ROUNDING = (Family.ARITHMETIC, Family.REDUCTION)
_SHARES_A_TIE = "XLA also computes one of its values, and a comparison needs the same bits in both"


def with_tied_groups(
    graph: Graph, partition: Partition, reasons: dict[Unit, str]
) -> dict[Unit, str]:
    """`reasons`, and one for each group that must follow those to XLA."""
    compared = set(_compared(graph))
    if not compared or not reasons:
        return reasons
    groups = [unit for unit in partition.units() if unit.tasks and not unit.has(Kind.LOOP)]
    links = {group: list(_links(group, compared)) for group in groups}
    sharing: dict[Node, list[Unit]] = {}
    for group in groups:
        for link in links[group]:
            sharing.setdefault(link, []).append(group)
    reasons, stack = dict(reasons), list(reasons)
    while stack:
        for link in links.get(stack.pop(), ()):
            followers = [group for group in sharing.pop(link, ()) if group not in reasons]
            reasons.update(dict.fromkeys(followers, _SHARES_A_TIE))
            stack += followers
    return reasons


def _compared(graph: Graph) -> Iterator[Node]:
    """The arithmetic whose floats are compared with another array."""
    for node in graph.nodes:
        if node.kind in kinds.COMPARISONS and node.reason is None:
            sides = [wanted_from(var, node) for var in node.inputs]
            floats = dtypes.kind(node.inputs[0].dtype) == "float"
            if floats and all(side.constant is None for side in sides):
                sources = (side.node for side in sides if side.node)
                yield from (source for source in sources if family_of(source) in _ROUNDING)


def _links(group: Unit, compared: set[Node]) -> Iterator[Node]:
    """What the group must do on the same side as others. The halves of a reduction are such."""
    yield from compared.intersection(group.nodes())
    yield from (task.node for task in group.tasks if task.kind in (Kind.PARTS, Kind.FINISH))
