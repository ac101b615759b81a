"""Grows a region from a factorization, over its neighbours that keep to their own lanes."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import (
    DECOMPOSED,
    batch_dims,
    decomposition_of,
)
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


def alone(seed: Node) -> Region:
    shape = seed.output.shape
    dims = [d for d in batch_dims(seed) if shape[d] > 1]
    places = {d: place for place, d in enumerate(dims)}
    lanes = dict.fromkeys(_arrays(seed), places)
    return Region([seed], [shape[d] for d in dims], lanes)


def grown(seed: Node, nodes: Sequence[Node], code_budget: int) -> Region:
    """The nearest nodes first, for as long as their code is likely to fit a kernel."""
    start, neighbours = alone(seed), _neighbours(nodes)
    lanes, count = dict(start.lanes), math.prod(start.batch)
    most_values = max(limits.REGION_VALUES, limits.REGION_GROWTH * _largest(seed) // count)

    def is_batched(var: Var, found: Lanes) -> bool:
        return len(found.get(var, ())) == len(start.batch)

    def is_small(var: Var, found: Lanes) -> bool:
        """Large weights that all lanes share are for the tensor cores."""
        return var.size <= most_values * (count if is_batched(var, found) else 1)

    members, waiting = {seed}, deque(_arrays(seed))
    seen, room = set(waiting), code_budget * count - _work(seed)
    while waiting:
        for node in neighbours[waiting.popleft()]:
            if node in members or not _has_kernel_form(node) or _work(node) > room:
                continue
            found = lanes_through(node, lanes)
            if found is None or not all(is_small(var, found) for var in _arrays(node)):
                continue
            if all(is_batched(var, found) for var in node.outputs):
                members.add(node)
                lanes |= found
                room -= _work(node)
                waiting += (v for v in _arrays(node) if v not in seen and is_batched(v, found))
                seen.update(_arrays(node))
    return Region(_trimmed(_convex(members, seed, nodes)), start.batch, lanes)


def dependents(members: Collection[Node], nodes: Sequence[Node]) -> set[Node]:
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


def _has_kernel_form(node: Node) -> bool:
    if isinstance(node, LoopNode):
        # A long loop gains more from its own rewrites and teams than from a launch saved.
        is_short = 1 < (node.control.length or 0) <= limits.REGION_STEPS
        is_plain = not any(is_vote(op) or op.kind == kinds.TRAP for op in node.operations())
        return is_short and is_plain and node.is_as_written and not node.is_map
    if node.kind in DECOMPOSED:
        return bool(node.inputs) and callable(decomposition_of(node))
    return node.eqn is not None and (node.refusal is None or support.objection(node) is None)


def _largest(node: Node) -> int:
    return max(var.size for var in _arrays(node))


def _work(node: Node) -> int:
    """Roughly the instructions of all lanes. A loop's are those of one step."""
    if isinstance(node, LoopNode):
        return sum(map(_work, node.body))
    if node.kind in DECOMPOSED:
        own = [n for d, n in enumerate(node.inputs[0].shape) if d not in batch_dims(node)]
        return (3 * min(own) // 2 + _DIVISION) * _largest(node)
    rule = RULES[node.kind]
    terms = Reduction(node).length if rule.family is Family.REDUCTION else 1
    return 0 if rule.family is Family.VIEW else terms * rule.cost(node) * node.output.size


def _convex(members: set[Node], seed: Node, nodes: Sequence[Node]) -> list[Node]:
    """Of two members with an outsider on a path between them, one must go, and never the seed."""
    needed, early = {seed}, set[Node]()  # by the seed, and by an outsider that the seed needs
    has_early_effect = False
    for node in reversed(nodes):
        is_early = node in early or (has_early_effect and node.has_effects)
        if is_early or node in needed:
            is_early = is_early or node not in members
            has_early_effect |= node.has_effects
            (early if is_early else needed).update(v.node for v in node.sources if v.node)
    members = members - early
    members -= dependents(members, nodes)
    return [node for node in nodes if node in members]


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
