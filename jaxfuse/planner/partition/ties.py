"""Keeps a value that decides a tie from being computed both by a kernel and by XLA.

The gradient of a maximum asks where `y == max(y)`, and `y` is often recomputed for that. Kernels
agree with each other bit for bit, but XLA rounds in its own way. If one of them found the maximum
and the other compared with it, no element would match and the gradient would silently be zero.
Likewise `sqrt(y - min(y))` would be a NaN. So a kernel that shares such a value with XLA is left to
XLA too. A loop is worth more than that, and loads the value instead.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from jaxfuse.planner.analyse.rounding import compares, keeps_bits, rounds
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.refusal import Cause, Refusal


def with_tied_groups(
    graph: Graph, partition: Partition, refusals: dict[Unit, Refusal]
) -> dict[Unit, Refusal]:
    """`refusals`, and one for each group that must follow those to XLA."""
    if not refusals:
        return refusals
    tied = (each for each in connected(ties_of(graph, partition)) if refusals.keys() & each)
    return {group: Refusal(Cause.SHARES_A_TIE) for each in tied for group in each} | refusals


def ties_of(graph: Graph, partition: Partition) -> dict[Unit, list[Hashable]]:
    """For each group, what it must do on the same side as others."""
    compared = _deciding(graph, partition)
    groups = (unit for unit in partition.units() if unit.tasks and not unit.has(Kind.LOOP))
    return {group: list(_links(group, compared)) for group in groups}


def connected(links: Mapping[Unit, Sequence[Hashable]]) -> Iterator[list[Unit]]:
    """The groups, gathered by the links that they have in common."""
    sharing: dict[Hashable, list[Unit]] = {}
    for group, own in links.items():
        for link in own:
            sharing.setdefault(link, []).append(group)
    seen: set[Unit] = set()
    for first in (group for group in links if group not in seen):
        members = [first]
        seen.add(first)
        for link in (link for member in members for link in links[member]):
            reached = [group for group in dict.fromkeys(sharing.pop(link, ())) if group not in seen]
            seen.update(reached)
            members += reached
        yield members


def tied_to_loops(graph: Graph, partition: Partition, in_xla: Collection[Unit]) -> set[Var]:
    """The values that a loop's kernel must load, where it would now compute them as XLA does."""
    loops = [unit for unit in partition.units() if unit.has(Kind.LOOP)]
    if not loops or not in_xla:
        return set()
    shared = _deciding(graph, partition)
    shared &= {node for unit in loops for node in unit.nodes()}
    shared &= {node for unit in in_xla for node in unit.nodes()}
    return {var for node in shared for var in node.outputs}


def _deciding(graph: Graph, partition: Partition) -> set[Node]:
    """The nodes whose rounding can decide a comparison, and that several groups may compute."""

    def is_settled(var: Var) -> bool:
        """Storing `-y` or `y.T` does not keep another group from computing `y` again."""
        node = var.node
        return not node or bool(node.refusal) or (var in stored and not keeps_bits(node))

    stored = partition.arrays.in_memory
    compared = (var for node in graph.nodes if compares(node) for var in node.inputs)
    return set(filter(rounds, producers(compared, lambda node: node.inputs, is_settled)))


def _links(group: Unit, compared: set[Node]) -> Iterator[Node]:
    """The halves of a reduction belong together too."""
    yield from compared.intersection(group.nodes())
    yield from (task.node for task in group.tasks if task.kind in (Kind.PARTIAL, Kind.FINISH))
