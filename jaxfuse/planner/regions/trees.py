"""Finds the trees of `associative_scan`, which is also how JAX differentiates running results.

Each level halves the sequences with strided slices, and later interleaves two halves again: it
adds two pads with one element between all others. A transposed tree has such pads too.
"""

from collections import defaultdict
from collections.abc import Iterable

from jaxfuse.planner.graph.nodes import Node

_FEWEST_LEVELS = 3  # that tell a tree from an upsampling, or from the gradient of `x[::2]`


def spread_along(node: Node) -> int | None:
    """The axis along which a node makes room for the other half of a level, if it does."""
    if node.kind != "pad" or node.refusal or node.eqn is None:
        return None
    padded = {
        d: gap for d, (*ends, gap) in enumerate(node.params["padding_config"]) if gap or any(ends)
    }
    return next(iter(padded)) if [*padded.values()] == [1] else None


def trees_in(nodes: Iterable[Node]) -> list[tuple[int, list[Node]]]:
    """Each with its axis and its pads, the longest first. Trees of like shapes count as one."""
    alike: dict[tuple[int, tuple[int, ...]], list[Node]] = defaultdict(list)
    for node in nodes:
        if (axis := spread_along(node)) is not None:
            shape = node.output.shape
            alike[axis, shape[:axis] + shape[axis + 1 :]].append(node)
    return [
        (axis, sorted(pads, key=lambda pad: -pad.output.size))
        for (axis, _), pads in alike.items()
        if len({pad.output.size for pad in pads}) >= _FEWEST_LEVELS
    ]
