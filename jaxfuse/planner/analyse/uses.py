"""What each array of a loop is needed for. A reduction that no step waits for can come later."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Flag, auto

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import NUMBERS
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.reductions import terms_of

_INEXACT = dtypes.of_kind("float", "complex")
_LINEAR = frozenset({
    "add", "add_any", "sub", "neg", "real", "imag", "conj", "complex", "reduce_sum", "identity",
    "reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "slice", "pad", "concatenate",
    "stack", "split", "unstack", "pvary",
})  # fmt: skip


class Use(Flag):
    TOTAL = auto()  # a total gets a linear function of it added
    RETURNED = auto()  # it goes into the `ys` of the outermost loop
    STEP = auto()  # the loop cannot go on without it
    PREDICATE = auto()  # with STEP: it decides whether a while loop goes on


def linear_in(node: Node, has_sum: Mapping[Var, int]) -> list[int]:
    """The positions of the inputs that a node is linear in, together, while the others stay fixed.

    A product is linear in either factor, and is taken to be so in the one with the longer sum.
    """
    if node.refusal or node.output.dtype not in NUMBERS:
        return []
    if node.kind == "select_n":  # its index only selects, also if the same array is a case
        return list(range(1, len(node.inputs)))
    if node.kind in kinds.SUMMING_SCATTERS:
        return [0, 2]
    if node.kind in _LINEAR:
        return list(range(len(node.inputs)))
    # A cast to an integer or to 8 bits is there to quantize, and a matrix product can hold one.
    arrays = (*node.inputs, node.output)
    quantizes = any(var.dtype not in _INEXACT or var.dtype.itemsize == 1 for var in arrays)
    if node.kind == "mul" or (node.kind == "dot_general" and not (quantizes or node.is_sharded)):
        left, right = (has_sum.get(var, 0) for var in node.inputs)
        return [] if left == right else [int(right > left)]
    return [0] if node.kind in ("div", "convert_element_type") and not quantizes else []


def linear_part(result: Var, linear: Mapping[Node, list[int]]) -> dict[Node, list[int]]:
    """Of some nodes in order, each with its linear inputs, those that lead to `result` that way."""
    wanted, found = {result}, []
    for node, positions in reversed(list(linear.items())):
        if not wanted.isdisjoint(node.outputs):
            found.append(node)
            wanted.update(node.inputs[n] for n in positions)
    return {node: linear[node] for node in reversed(found)}


def uses_in(loop: LoopNode, totals: Collection[Carried]) -> Mapping[Var, Use]:
    longest_sum: dict[Var, int] = {}
    _find_sums(loop, longest_sum)
    uses: dict[Var, Use] = defaultdict(lambda: Use(0))
    for y in loop.ys:  # a map is written to save memory, so its terms are never stacked
        uses[y.element] |= Use.STEP if loop.is_map else Use.RETURNED
    _propagate(loop, totals, longest_sum, uses)
    return uses


def _find_sums(loop: LoopNode, longest_sum: dict[Var, int]) -> None:
    for node in loop.body:
        if isinstance(node, LoopNode):
            _find_sums(node, longest_sum)
            for carry in node.carries:
                sources = carry.init, carry.next
                longest_sum[carry.final] = max(longest_sum.get(var, 0) for var in sources)
        elif longest := max([terms_of(node), *(longest_sum.get(var, 0) for var in node.inputs)]):
            longest_sum |= dict.fromkeys(node.outputs, longest)


def _propagate(
    loop: LoopNode, totals: Collection[Carried], sums: Mapping[Var, int], uses: dict[Var, Use]
) -> None:
    for carry in loop.carries:
        can_wait = carry in totals and Use.STEP not in uses[carry.final]
        uses[carry.next] |= Use.TOTAL if can_wait else Use.STEP
        uses[carry.init] |= uses[carry.final] if can_wait else Use.STEP
    for test in loop.control.tests:
        uses[test] |= Use.STEP | Use.PREDICATE
    for node in reversed(loop.body):
        if isinstance(node, LoopNode):
            for y in node.ys:
                uses[y.element] |= Use.STEP
            _propagate(node, totals, sums, uses)
            continue
        use = Use(0)
        for var in node.outputs:
            use |= uses[var]
        linear = linear_in(node, sums) if Use.TOTAL in use else []
        for position, var in enumerate(node.inputs):
            breaks = Use.TOTAL in use and position not in linear
            uses[var] |= use & ~Use.TOTAL | Use.STEP if breaks else use
