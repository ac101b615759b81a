"""The roles that a carry can have: a counter, or a total."""

from collections import defaultdict

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var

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


def products_of_inputs(nest: LoopNode) -> list[Node]:
    """The matrix products that need no loop, as they are made of `xs`, counters and constants."""
    counters = [carry for carry in nest.carries if counter_stride(carry)]
    found = {carry.current for carry in nest.all_carries() if carry not in counters}
    found.update(var for loop in nest.nest() for var in loop.outputs)
    state = computed_from(nest.operations(), found)
    return [n for n in nest.operations() if n.kind == "dot_general" and n.output not in state]


def totals_in(loop: LoopNode) -> set[Carried]:
    """The carries of a nest that are only added to, if only in a branch: no step looks at them."""
    users: dict[Var, list[Node | Carried | None]] = defaultdict(list)  # None: a result of a step
    for node in loop.operations():
        for var in node.inputs:
            users[var].append(node)
    totals: set[Carried] = set()
    nest = list(loop.nest())
    for each in nest:
        for var in each.results:
            users[var].append(None)
        for carry in each.carries:
            users[carry.init].append(carry)

    def only_adds(carry: Carried) -> bool:
        """Whether all that the carry flows into holds it just once, and ends in its next value."""
        holders, pending = {carry.current}, [carry.current]
        while pending:
            holder = pending.pop()
            if holder is carry.next and users[holder] == [None]:
                continue
            for user in users[holder]:
                if isinstance(user, Carried) and user in totals:  # an inner loop goes on adding
                    result = user.final
                elif isinstance(user, Node) and _keeps_adding(user, holder, carry):
                    result = user.output
                else:
                    return False
                pending += [] if result in holders else [result]
                holders.add(result)
        makers = (var.node for var in holders if var.node and not isinstance(var.node, LoopNode))
        return carry.next in holders and all(_holds_once(node, holders) for node in makers)

    for each in reversed(nest):
        if not each.control.stops_apart:  # such lanes have no sum in common
            totals.update(c for c in each.carries if c.current.dtype in NUMBERS and only_adds(c))
    return totals


def _holds_once(node: Node, holders: set[Var]) -> bool:
    holds = [var in holders for var in node.inputs]
    if node.kind == "select_n":  # in each case, and not in the index
        return not holds[0] and all(holds[1:])
    return sum(holds) == 1


def _keeps_adding(node: Node, total: Var, carry: Carried) -> bool:
    if not node.is_understood or node.output.shape != total.shape:
        return False
    if node.kind in kinds.SUMMING_SCATTERS:
        return node.inputs[0] is total
    if node.kind == "convert_element_type":  # to a wider type, or back
        result, own = node.output.dtype, carry.current.dtype
        is_wider = dtypes.kind(result) == dtypes.kind(own) and result.itemsize > own.itemsize
        return result == own or (is_wider and dtypes.is_inexact(own))
    is_subtracted = node.kind == "sub" and node.inputs[1] is total
    return node.kind in ("add", "add_any", "sub", "identity", "select_n") and not is_subtracted
