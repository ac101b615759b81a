"""Which operations round, and which would notice if two copies of a value rounded differently."""

from jaxfuse.ir import dtypes
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, constant_in
from jaxfuse.planner.rules import MOVES, family_of

_FLOATS = dtypes.of_kind("float")
_EXTREMES = frozenset({
    "reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "reduce_window_max",
    "reduce_window_min", "scatter-max", "scatter-min", "sort", "top_k",
})  # fmt: skip
_NEVER_ROUND = frozenset(["select_n", "neg", "abs", "max", "min", "clamp"])


def compares(node: Node, in_loop: bool = False) -> bool:
    """Whether it sets floats against each other. In a loop, any input may get that far."""
    if isinstance(node, LoopNode):
        return any(compares(inner, in_loop=True) for inner in node.operations())
    varying = sum(var.dtype in _FLOATS and constant_in(var) is None for var in node.inputs)
    if node.kind in kinds.COMPARISONS or (in_loop and node.kind in ("max", "min")):
        return varying == 2
    return node.kind in _EXTREMES and varying > 0


def keeps_bits(node: Node) -> bool:
    if node.kind == "convert_element_type":
        return node.inputs[0].dtype.itemsize < node.output.dtype.itemsize
    return family_of(node) in MOVES or node.kind in _NEVER_ROUND


def rounds(node: Node) -> bool:
    if family_of(node) is None or keeps_bits(node):
        return False
    return dtypes.is_inexact(node.output.dtype)
