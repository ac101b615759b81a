"""Grows a region from a seed, over its neighbours that keep to their own lanes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read.decompositions import DECOMPOSED, batch_dims
from jaxfuse.planner.regions.lanes import Lanes, lanes_through
from jaxfuse.planner.rules import RULES, Family, family_of
from jaxfuse.planner.rules.reductions import Reduction

_DIVISION = 12  # instructions, which elimination spends on about every element


@dataclass(frozen=True)
class Region:
    """Nodes that can run as one: no path leaves them and comes back."""

    members: Sequence[Node]  # each after its inputs
    batch: Sequence[int]
    lanes: Lanes
    # Reductions of members' results, of which the region does each lane's part.
    totals: Sequence[Node] = ()


@dataclass(frozen=True)
class Room:
    """What a region may grow over."""

    admits: Callable[[Node], bool]
    values: float = math.inf  # of any one array, in each lane
    code: float = math.inf  # instructions of each lane
    # Where one of two members must go, the one that follows from such a node stays.
    is_anchor: Callable[[Node], bool] = lambda _: False


def alone(seed: Node, dims: Sequence[int]) -> Region:
    """`dims` are the same in all its arrays, and become the lanes."""
    shape = seed.output.shape
    places = {d: place for place, d in enumerate(d for d in dims if shape[d] > 1)}
    lanes = {var: places for var in _arrays(seed) if var.shape}
    return Region([seed], [shape[d] for d in places], lanes)


def grown(start: Region, nodes: Sequence[Node], room: Room) -> Region:
    """The nearest nodes first, for as long as their code is likely to fit a kernel."""
    (seed,), neighbours = start.members, _neighbours(nodes)
    lanes, count = dict(start.lanes), math.prod(start.batch)

    def is_batched(var: Var, found: Lanes) -> bool:
        return len(found.get(var, ())) == len(start.batch)

    def is_small(var: Var, found: Lanes) -> bool:
        """Large weights that all lanes share are for the tensor cores."""
        return var.size <= room.values * math.prod(var.shape[d] for d in found.get(var, ()))

    members, waiting = {seed}, deque(_arrays(seed))
    seen, left = set(waiting), room.code * count - _work(seed)
    while waiting:
        for node in neighbours[waiting.popleft()]:
            if node in members or not room.admits(node) or _work(node) > left:
                continue
            found = lanes_through(node, lanes)
            if found is None or not all(is_small(var, found) for var in _arrays(node)):
                continue
            if all(is_batched(var, found) for var in node.outputs):
                members.add(node)
                lanes |= found
                left -= _work(node)
                waiting += (v for v in _arrays(node) if v not in seen and is_batched(v, found))
                seen.update(_arrays(node))
    convex = _convex(members, seed, nodes, room.is_anchor)
    return replace(start, members=_trimmed(convex), lanes=lanes)


def largest_array(node: Node) -> int:
    return max(var.size for var in _arrays(node))


def downstream(members: Collection[Node], nodes: Sequence[Node]) -> set[Node]:
    """The other nodes that must come after some of `members`, and all that must follow those."""
    late: set[Node] = set()
    has_late_effect = False
    for node in nodes:
        makers = [var.node for var in node.sources]
        leaves = node not in members and any(maker in members for maker in makers)
        if leaves or not late.isdisjoint(makers) or (has_late_effect and node.has_effects):
            late.add(node)
            has_late_effect |= node.has_effects
    return late


def _arrays(node: Node) -> list[Var]:
    return list(dict.fromkeys((*node.inputs, *node.outputs)))


def _neighbours(nodes: Sequence[Node]) -> dict[Var, list[Node]]:
    """The node that makes each array, and those that use it."""
    found = defaultdict(list)
    for node in nodes:
        for var in _arrays(node):
            found[var].append(node)
    return found


def _work(node: Node) -> int:
    """Roughly the instructions of all lanes. A loop's are those of one step."""
    if isinstance(node, LoopNode):
        return sum(map(_work, node.body))
    if node.kind in DECOMPOSED and node.kind not in RULES:
        own = [n for d, n in enumerate(node.inputs[0].shape) if d not in batch_dims(node)]
        return (3 * min(own) // 2 + _DIVISION) * largest_array(node)
    rule = RULES[node.kind]
    terms = Reduction(node).length if rule.family is Family.REDUCTION else 1
    return 0 if rule.family is Family.VIEW else terms * rule.cost(node) * node.output.size


def _convex(
    members: set[Node], seed: Node, nodes: Sequence[Node], is_anchor: Callable[[Node], bool]
) -> list[Node]:
    """Of two members with an outsider on a path between them, one must go, and never the seed."""
    members = members - _too_early({seed}, members, nodes)
    if anchors := set(filter(is_anchor, members)):
        after = following({seed, *anchors}, members, nodes)
        members -= _too_early(after - downstream(after, nodes), members, nodes)
    members -= downstream(members, nodes)
    return [node for node in nodes if node in members]


def _too_early(kept: set[Node], members: set[Node], nodes: Sequence[Node]) -> set[Node]:
    """What the `kept` members need by way of an outsider."""
    needed, early = set(kept), set[Node]()
    has_early_effect = False
    for node in reversed(nodes):
        is_early = node in early or (has_early_effect and node.has_effects)
        if is_early or node in needed:
            is_early = is_early or node not in members
            has_early_effect |= node.has_effects
            (early if is_early else needed).update(v.node for v in node.sources if v.node)
    return early


def following(first: set[Node], members: set[Node], nodes: Sequence[Node]) -> set[Node]:
    """Those and the members that are computed from them, with no outsider between."""
    found = set(first)
    for node in nodes:
        if node in members and any(var.node in found for var in node.sources):
            found.add(node)
    return found


def _trimmed(members: list[Node]) -> list[Node]:
    """Less the views that cost nothing outside, where a member's result might have to be stored."""
    kept: dict[Node | None, None] = {}
    for node in members:
        is_view = family_of(node) in (Family.RESHAPE, Family.VIEW) and len(node.inputs) == 1
        if not is_view or any(var.node in kept for var in node.sources):
            kept[node] = None
    used: set[Node | None] = set()
    for node in reversed(members):
        if node in kept and (node in used or node.kind != "broadcast_in_dim"):
            used |= {node, *(var.node for var in node.sources)}
    return [node for node in members if node in kept and node in used]
