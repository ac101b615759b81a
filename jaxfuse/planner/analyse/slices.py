"""Finds the carries that a step leaves as they are outside some windows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.rules.indexing import UPDATES


@dataclass(frozen=True)
class Slices:
    """A step lends the array to some inner loops, one after the other, and then updates it."""

    borrowers: Mapping[Carried, "Slices"]
    updates: tuple[Node, ...]  # which have the windows
    is_read_back: bool  # by anything but its own next value

    @property
    def all_updates(self) -> list[Node]:
        inner = (node for slices in self.borrowers.values() for node in slices.all_updates)
        return [*inner, *self.updates]


def slices_in(nest: LoopNode) -> dict[Carried, Slices]:
    loops, found = list(nest.nest()), dict[Carried, Slices]()
    uses = Counter(var for node in nest.operations() for var in node.inputs)
    uses.update(var for loop in loops for var in (*loop.results, *(c.init for c in loop.carries)))
    updated = {node.output.shape for node in nest.operations() if node.kind in UPDATES}
    for loop in reversed(loops):
        inner = (carry for each in loop.inner_loops for carry in each.carries)
        # An inner loop can write in place what nothing else reads.
        takers = {c.init: (c, found[c]) for c in inner if c in found and uses[c.init] == 1}
        for carry in loop.carries:
            if carry.current.shape in updated and (some := _slices_of(loop, carry, takers, uses)):
                found[carry] = some
    return found


def _slices_of(
    loop: LoopNode,
    carry: Carried,
    takers: Mapping[Var, tuple[Carried, Slices]],
    uses: Counter[Var],
) -> Slices | None:
    """The gradient of `x[i]` is among them, which adds an array that is zero but for a window."""
    returned, borrowers = carry.current, dict[Carried, Slices]()
    while returned in takers:
        borrower, borrowers[borrower] = takers[returned]
        returned = borrower.final
    like_carry, like_zero = {returned}, set[Var]()
    kept: dict[Node, tuple[Var, ...]] = {}  # the inputs that show through a node
    for node in loop.body:
        if node.refusal or not node.outputs or node.output.shape != returned.shape:
            continue
        like_zero.update(var for var in node.inputs if constant_in(var) == 0)
        for alike in (like_carry, like_zero):
            if through := _shows_through(node, alike, like_zero):
                alike.add(node.output)
                kept.setdefault(node, through)
    if carry.next not in like_carry:
        return None
    chain = list(producers([carry.next], kept.__getitem__, lambda var: var.node not in kept))
    passed_on = Counter([carry.next, *(var for node in chain for var in kept[node])])
    updates = tuple(node for node in chain if node.kind in UPDATES)
    is_read_back = any(uses[var] > passed_on[var] for var in like_carry)
    is_read_back |= any(slices.is_read_back for slices in borrowers.values())
    return Slices(borrowers, updates, is_read_back) if updates or borrowers else None


def _shows_through(node: Node, alike: set[Var], like_zero: set[Var]) -> tuple[Var, ...]:
    """The inputs that make a node's result one of `alike` outside all windows, if any do."""
    if (node.kind in UPDATES or node.kind == kinds.TRAP) and node.inputs[0] in alike:
        return node.inputs[:1]
    if node.kind == "select_n" and alike.issuperset(node.inputs[1:]):
        return node.inputs[1:]
    if node.kind == "add_any":
        for total, addend in (node.inputs, node.inputs[::-1]):
            if total in alike and addend in like_zero:
                return node.inputs
    return ()
