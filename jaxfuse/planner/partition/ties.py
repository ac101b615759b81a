"""Keeps a value that decides a tie from being computed both by a kernel and by XLA.

The gradient of a maximum asks where `y == max(y)`, and `y` is often recomputed for that. Kernels
agree with each other bit for bit, but XLA rounds in its own way. If one of them found the maximum
and the other compared with it, no element would match and the gradient would silently be zero.
Likewise `sqrt(y - min(y))` would be a NaN. So a kernel that shares such a value with XLA is left to
XLA too. A loop is worth more than that, and loads the value instead.
"""

from collections.abc import Collection, Iterator

from jaxfuse.ir import dtypes
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var, constant_in, producers
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.rules import MOVES, family_of

_FLOATS = dtypes.of_kind("float")
_EXTREMES = frozenset({
    "reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "reduce_window_max",
    "reduce_window_min", "scatter-max", "scatter-min", "sort", "top_k",
})  # fmt: skip
_NEVER_ROUND = frozenset(["select_n", "neg", "abs", "max", "min", "clamp"])
_SHARES_A_TIE = "XLA also computes one of its values, and a comparison needs the same bits in both"


def with_tied_groups(
    graph: Graph, partition: Partition, reasons: dict[Unit, str]
) -> dict[Unit, str]:
    """`reasons`, and one for each group that must follow those to XLA."""
    if not reasons:
        return reasons
    compared = _deciding(graph, partition)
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
        return not node or bool(node.reason) or (var in stored and not _keeps_bits(node))

    stored = partition.cuts.in_memory
    compared = (var for node in graph.nodes if compares(node) for var in node.inputs)
    return set(filter(rounds, producers(compared, lambda node: node.inputs, is_settled)))


def compares(node: Node, in_loop: bool = False) -> bool:
    """Whether it sets floats against each other. In a loop, any input may get that far."""
    if node.kind == "loop":
        return any(compares(inner, in_loop=True) for inner in node.params["body"].nodes)
    varying = sum(var.dtype in _FLOATS and constant_in(var) is None for var in node.inputs)
    if node.kind in kinds.COMPARISONS or (in_loop and node.kind in ("max", "min")):
        return varying == 2
    return node.kind in _EXTREMES and varying > 0


def _keeps_bits(node: Node) -> bool:
    if node.kind == "convert_element_type":
        return node.inputs[0].dtype.itemsize < node.output.dtype.itemsize
    return family_of(node) in MOVES or node.kind in _NEVER_ROUND


def rounds(node: Node) -> bool:
    if family_of(node) is None or _keeps_bits(node):
        return False
    return dtypes.kind(node.output.dtype) in ("float", "complex")


def _links(group: Unit, compared: set[Node]) -> Iterator[Node]:
    """What the group must do on the same side as others. The halves of a reduction are such."""
    yield from compared.intersection(group.nodes())
    yield from (task.node for task in group.tasks if task.kind in (Kind.PARTIAL, Kind.FINISH))
