"""What XLA does with the arrays beside its own operations, as seen in the programs it compiles.

A matrix product is rarely one kernel. XLA pads, transposes, joins and splits around it, and fuses
the program's own work into those steps. Beside a kernel each is one more pass over the array.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.rules import RULES

# The chance that XLA would never have stored an array, or not in a pass of its own. Between the
# two, it times both forms of a product and takes the faster.
SURELY, PERHAPS, NEVER = 1.0, 0.5, 0.0

_TILE = 64 * 64  # results that one multiprocessor computes
_SPLIT_TERMS = 128  # from which the sums of a product with too few tiles are split
_MERGED_BYTES = 64 << 20  # of a product's arrays, up to which it joins one with the same operand

# What XLA fuses with elementwise neighbours, beyond the kinds that jaxfuse has rules for.
_FUSIBLE = frozenset({
    "reduce", "reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min",
    "select_and_scatter_add", "igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta",
    "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp",
})  # fmt: skip


def is_fusible(node: Node) -> bool:
    """Whether XLA computes it with loops of its own, where a library would be a barrier too."""
    if node.kind in kinds.MATRIX_PRODUCTS or not any(var.size for var in node.outputs):
        return False
    return node.kind in _FUSIBLE or (node.kind in RULES and not kinds.is_random(node.kind))


def _has_fixed_sizes(node: Node) -> bool:
    """Of an array with a symbolic shape, the planner knows not even the rank."""
    return all(len(var.shape) == var.aval.ndim for var in (*node.inputs, *node.outputs))


class Product:
    """A `dot_general`, as batches of rows by terms times terms by columns."""

    def __init__(self, node: Node, gpu: Gpu) -> None:
        self.node, self._gpu = node, gpu
        self.summed, self.batched = node.params["dimension_numbers"]
        left, right = node.inputs
        self.terms = math.prod(left.shape[d] for d in self.summed[0])
        batches = math.prod(left.shape[d] for d in self.batched[0])
        self.sides = [var.size // max(batches * self.terms, 1) for var in (left, right)]
        self.nbytes = left.nbytes + right.nbytes + node.output.nbytes

    @property
    def is_outer(self) -> bool:
        """It is then a broadcast multiplication to XLA."""
        return self.terms == 1

    @property
    def is_split(self) -> bool:
        """Its operands are then padded to whole parts, and a reduction adds those up."""
        is_small = self.node.output.size <= self._gpu.multiprocessors * _TILE
        return is_small and self.terms > _SPLIT_TERMS

    @cached_property
    def arithmetic_us(self) -> float:
        bytes_multiplied = self.node.output.size * self.terms * self.node.inputs[0].dtype.itemsize
        return bytes_multiplied / self._gpu.tensor_bytes_per_us

    @property
    def is_thin(self) -> bool:
        """Memory binds it, so XLA's own kernel keeps up with the library's and can take more in."""
        return self.arithmetic_us < self._gpu.memory_us(self.nbytes)

    def shared(self, side: int) -> Hashable:
        """What another product must have in common with this one, for XLA to join them."""
        operand = self.node.inputs[side]
        return wanted_from(operand, self.node), operand.size // max(self.sides[side], 1), side

    @property
    def may_merge(self) -> bool:
        return not self.batched[0] and self.nbytes <= _MERGED_BYTES

    def is_transposed(self, side: int) -> bool:
        """A library wants the batches outermost."""
        return sorted(self.batched[side]) != list(range(len(self.batched[side])))


class Neighbours:
    """How likely XLA is to fuse elementwise work into each of the operations that it runs."""

    def __init__(self, nodes: Iterable[Node], gpu: Gpu) -> None:
        dots = (node for node in nodes if node.kind == "dot_general" and _has_fixed_sizes(node))
        self.products = {node: Product(node, gpu) for node in dots}
        mergeable = (product for product in self.products.values() if product.may_merge)
        self._sharing = Counter(product.shared(side) for product in mergeable for side in (0, 1))

    def fuses_consumer(self, node: Node, consumer_reduces: bool) -> float:
        if not (product := self.products.get(node)):
            return SURELY if is_fusible(node) else NEVER
        is_sliced_apart = self._merges(product, 0) or self._merges(product, 1)
        if product.is_outer or product.is_split or is_sliced_apart:
            return SURELY
        return PERHAPS if product.is_thin and not consumer_reduces else NEVER

    def fuses_producer(self, node: Node, operand: int, producer_reads_more: bool) -> float:
        """`producer_reads_more` than it writes, as `a * b` does."""
        if not (product := self.products.get(node)):
            return SURELY if is_fusible(node) else NEVER
        is_padded = product.is_split and product.terms % _SPLIT_TERMS != 0
        is_joined = self._merges(product, 1 - operand)
        is_reduction = product.is_outer or min(product.sides) == 1
        if is_padded or is_joined or is_reduction or product.is_transposed(operand):
            return SURELY
        return PERHAPS if product.is_thin and not producer_reads_more else NEVER

    def _merges(self, product: Product, shared_side: int) -> bool:
        return product.may_merge and self._sharing[product.shared(shared_side)] > 1
