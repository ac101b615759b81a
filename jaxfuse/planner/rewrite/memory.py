"""What a version of a loop adds to the memory that the loop takes as it was written."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import chain

import numpy as np

from jaxfuse.planner import limits
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rewrite.rewriter import Version

Types = Counter[tuple[tuple[int, ...], np.dtype]]


def added_memory(version: Version, plain: Version) -> float:
    """What the arrays that pass between a loop and the nodes around it have grown by."""
    before, after = (_streamed(each.loop, each.loop.outputs) for each in (plain, version))
    return max(after - before - limits.SPARE_STREAMS, 0) / max(before, 1)


def fits_memory(version: Version, plain: Version) -> bool:
    """Bounds what grows with the steps: a loop with no `ys` may have millions of them."""
    before, after = (_streamed(v.loop, [y.whole for y in v.loop.ys]) for v in (plain, version))
    products = (node for node in {*version.nodes} - {*plain.nodes} if node.kind == "dot_general")
    factors = (var.nbytes for node in products for var in node.inputs if var.node in version.nodes)
    return max([after - before, *factors]) <= max(limits.MOST_MEMORY * before, limits.SPARE_BYTES)


def leanest(others: list[Version], tables: list[list[Version]], loop: LoopNode) -> list[Version]:
    """Those that fit the tightest bound that some way with the tables fits.

    A way is judged by its last version, from which all that can leave has left.
    """
    xs = set(loop.xs.values())
    kept = sum(var.nbytes for var in (*xs, *loop.outputs))

    def added(version: Version) -> int:
        """An array of the type of one of the `xs` can take its place, if that is a residual."""
        return _bytes(_types(version.loop.outputs) - _types(loop.outputs) - _types(xs))

    least = min(added(way[-1]) for way in tables)
    bounds = (share * kept for share in limits.ADDED_MEMORY)
    room = next((bound for bound in bounds if least <= bound), limits.SPARE_BYTES)
    return [each for each in chain(others, *tables) if added(each) <= room]


def _streamed(loop: LoopNode, outputs: Iterable[Var]) -> int:
    """An output can take the place of one of the `xs`, if that is a residual."""
    xs = set(loop.xs.values())
    return sum(x.nbytes for x in xs) + _bytes(_types(outputs) - _types(x for x in xs if x.node))


def _bytes(types: Types) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types.elements())


def _types(arrays: Iterable[Var]) -> Types:
    return Counter((var.shape, var.dtype) for var in arrays)
