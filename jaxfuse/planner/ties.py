"""Keeps a value that decides a tie from being computed both by a kernel and by XLA.

The gradient of a maximum asks where `y == max(y)`, and `y` is often recomputed for that. Kernels
agree with each other bit for bit, but XLA rounds in its own way. If one of them found the maximum
and the other compared with it, no element would match and the gradient would silently be zero.
Likewise `sqrt(y - min(y))` would be a NaN.
"""

from collections.abc import Iterator

from jaxfuse.ir import dtypes
from jaxfuse.planner import kinds
from jaxfuse.planner.graph import Graph, Node, Var, constant_in, producers
from jaxfuse.planner.partition import Partition, Unit
from jaxfuse.planner.rules import MOVES, family_of
from jaxfuse.planner.tasks import Kind

_EXTREMES = frozenset(["reduce_max", "reduce_min", "argmax", "argmin"])
_NEVER_ROUND = frozenset(["select_n", "neg", "abs", "max", "min", "clamp"])
_SHARES_A_TIE = "XLA also computes one of its values, and a comparison needs the same bits in both"


def with_tied_groups(
    graph: Graph, partition: Partition, reasons: dict[Unit, str]
) -> dict[Unit, str]:
    """`reasons`, and one for each group that must follow those to XLA."""
    if not reasons:
        return reasons
    inlined = producers(_compared(graph), lambda node: node.inputs, partition.cuts.is_in_memory)
    compared = set(filter(_rounds, inlined))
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


def _compared(graph: Graph) -> Iterator[Var]:
    """The floats that are compared with each other."""
    for node in graph.nodes:
        if node.kind in _EXTREMES or node.kind in kinds.COMPARISONS:
            varying = all(constant_in(var) is None for var in node.inputs)
            if varying and node.reason is None and dtypes.kind(node.inputs[0].dtype) == "float":
                yield from node.inputs


def _rounds(node: Node) -> bool:
    if family_of(node) in (None, *MOVES) or node.kind in _NEVER_ROUND:
        return False
    result = node.output.dtype
    widens = node.kind == "convert_element_type" and node.inputs[0].dtype.itemsize < result.itemsize
    return dtypes.kind(result) in ("float", "complex") and not widens


def _links(group: Unit, compared: set[Node]) -> Iterator[Node]:
    """What the group must do on the same side as others. The halves of a reduction are such."""
    yield from compared.intersection(group.nodes())
    yield from (task.node for task in group.tasks if task.kind in (Kind.PARTS, Kind.FINISH))
