"""A task computes some arrays from others in memory. All between them is recomputed inside it."""

import itertools
import math
import operator
from dataclasses import dataclass
from enum import Enum, auto

from jaxfuse.ir.plan import extent_of
from jaxfuse.planner.graph import Node, Var
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction


class Kind(Enum):
    MAP = auto()  # an array, element by element
    REDUCE = auto()
    PARTS = auto()  # the first half of a reduction that many blocks share
    FINISH = auto()  # and the second, over the parts
    LOOP = auto()


@dataclass(frozen=True, eq=False)
class Task:
    kind: Kind
    node: Node
    results: tuple[Var, ...]
    leaves: frozenset[Var]
    optional: bool = False  # made only to share work, so it may be inlined after all

    @property
    def swept(self) -> Var:
        """The array that the task visits every element of. A loop has none."""
        if self.kind is Kind.FINISH:
            return next(iter(self.leaves))
        return self.results[0] if self.kind is Kind.MAP else self.node.inputs[0]

    @property
    def size(self) -> int:
        if self.kind is Kind.LOOP:
            layout = self.node.params["layout"]
            return extent_of((*layout.lanes, *layout.row))
        return self.swept.size


def parts_for(reduction: Reduction) -> int:
    """Into how many parts to split a reduction so that it fills a GPU; 1 to leave it whole."""
    operand, length = reduction.operand, reduction.length
    kept = operand.size // length
    if not reduction.has_one_pass:
        return 1
    if _contiguous_dimension(operand) in reduction.dims:
        # One cluster of blocks holds a row of up to 2**17, and then needs no second launch.
        if kept >= 128 or length <= (1 << 14 if kept == 1 else 1 << 17):
            return 1
        return min(math.ceil(length / 8192), math.ceil(8 * _MULTIPROCESSORS / kept))
    if length < 256 or operand.size < 1 << 18 or kept >= 1 << 15:
        return 1
    if kept > 1 << 13:  # the columns alone nearly fill a GPU
        return 8
    # The parts are written and read again, which matters once they no longer stay in the cache.
    rows_a_part = 4 if operand.size <= 1 << 22 else 16
    parts = max(min((1 << 21) // kept, length // rows_a_part, operand.size // 2048), 1)
    return next((n * _MULTIPROCESSORS for n in (4, 2, 1) if n * _MULTIPROCESSORS <= parts), parts)


def _contiguous_dimension(var: Var) -> int | None:
    """The dimension along which what `var` is computed from lies together in memory.

    Short dimensions inside it do not count, as one thread takes them whole.
    """
    dims = list(range(len(var.shape)))
    for _ in range(32):
        node = var.node
        if node is None or node.reason is not None:
            break
        if node.kind == "transpose":
            dims = [d for _, d in sorted(zip(node.params["permutation"], dims, strict=True))]
            var = node.inputs[0]
        elif family_of(node) is Family.ARITHMETIC and (
            alike := [source for source in node.inputs if source.shape == var.shape]
        ):
            var = alike[0]
        else:
            break
    together = itertools.accumulate(var.shape[::-1], operator.mul)
    return next((d for d, n in zip(dims[::-1], together, strict=True) if n > _SHORT), None)


_SHORT = 16
# An H100's. The same plan serves every GPU, so that results do not depend on the card.
_MULTIPROCESSORS = 132
