"""The roles that a carry can have: a counter, a total, or an array written a slice at a time."""

from collections import Counter
from dataclasses import dataclass

from jaxfuse.ir import dtypes
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.rules.indexing import UPDATES

NUMBERS = dtypes.of_kind("signed", "unsigned", "float", "complex")


def counter_stride(carry: Carried) -> Var | None:
    """The constant that each step adds to an integer scalar, or takes from it, if there is one."""
    counter, update = carry.current, carry.next.node
    if counter.shape or counter.aval.dtype not in dtypes.of_kind("signed", "unsigned"):
        return None
    if not update or update.refusal or update.kind not in ("add", "sub"):
        return None
    first, stride = update.inputs
    if update.kind == "add" and stride is counter:
        first, stride = stride, first
    return stride if first is counter and stride.constant is not None else None


def totals_in(loop: LoopNode) -> set[Carried]:
    """The carries of a nest that are only added to: no step looks at them."""
    uses: Counter[Var] = Counter()
    passed_to: dict[Var, Node | Carried] = {}
    for node in loop.operations():
        uses.update(node.inputs)
        passed_to |= dict.fromkeys(node.inputs, node)
    totals: set[Carried] = set()
    nest = list(loop.nest())
    for each in nest:
        uses.update([*each.results, *(carry.init for carry in each.carries)])
        passed_to |= {carry.init: carry for carry in each.carries}

    def only_adds(carry: Carried) -> bool:
        total = carry.current
        while uses[total] == 1 and total is not carry.next:
            user = passed_to.get(total)
            if isinstance(user, Carried) and user in totals:  # an inner loop goes on adding
                total = user.final
            elif isinstance(user, Node) and _keeps_adding(user, total, carry):
                total = user.output
            else:
                return False
        return uses[total] == 1

    for each in reversed(nest):
        if not each.control.stops_apart:  # such lanes have no sum in common
            totals.update(c for c in each.carries if c.current.dtype in NUMBERS and only_adds(c))
    return totals


def _keeps_adding(node: Node, total: Var, carry: Carried) -> bool:
    if node.refusal or node.output.shape != total.shape:
        return False
    if node.kind == "convert_element_type":  # to a wider type, or back
        result, own = node.output.dtype, carry.current.dtype
        is_wider = dtypes.kind(result) == dtypes.kind(own) and result.itemsize > own.itemsize
        return result == own or (is_wider and dtypes.kind(own) in ("float", "complex"))
    is_subtracted = node.kind == "sub" and node.inputs[1] is total
    return node.kind in ("add", "add_any", "sub", "identity") and not is_subtracted


@dataclass(frozen=True)
class Slices:
    """How a step changes a carry that it leaves as it is outside some windows."""

    updates: tuple[Node, ...]  # which have those windows
    is_read_back: bool  # by anything but its own next value


def slices_of(loop: LoopNode, carry: Carried) -> Slices | None:
    """The gradient of `x[i]` is among them, which adds an array that is zero but for a window."""
    like_carry, like_zero = {carry.current}, set[Var]()
    kept: dict[Node, tuple[Var, ...]] = {}  # the inputs that show through a node
    for node in loop.body:
        like_zero.update(var for var in node.inputs if constant_in(var) == 0)
        for alike in (like_carry, like_zero):
            if through := _shows_through(node, alike, like_zero):
                alike.add(node.output)
                kept.setdefault(node, through)
    if carry.next not in like_carry:
        return None
    chain = list(producers([carry.next], kept.__getitem__, lambda var: var.node not in kept))
    passed_on = Counter([carry.next, *(var for node in chain for var in kept[node])])
    uses = Counter([*loop.results, *(var for node in loop.body for var in node.inputs)])
    updates = tuple(node for node in chain if node.kind in UPDATES)
    is_read_back = any(uses[var] > passed_on[var] for var in like_carry)
    return Slices(updates, is_read_back) if updates else None


def _shows_through(node: Node, alike: set[Var], like_zero: set[Var]) -> tuple[Var, ...]:
    """The inputs that make a node's result one of `alike` outside all windows, if any do."""
    if node.kind in UPDATES and node.inputs[0] in alike:
        return node.inputs[:1]
    if node.kind == "select_n" and alike.issuperset(node.inputs[1:]):
        return node.inputs[1:]
    if node.kind == "add_any":
        for total, addend in (node.inputs, node.inputs[::-1]):
            if total in alike and addend in like_zero:
                return node.inputs
    return ()
