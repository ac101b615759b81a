"""Recognises a roll, and the gradient of one, in the pieces that JAX writes them as.

A roll reads one element of its source. Its pieces would ask for two, which doubles all that is
inlined into them.
"""

from dataclasses import replace

from jaxfuse.planner.graph.nodes import Node, Var, constant_in, makers_of
from jaxfuse.planner.rules.views import joined_dimension, strides_of


def as_roll(node: Node) -> Node:
    """The node, as a roll if that is what it computes."""
    if node.refusal is None and len(node.inputs) == 2:
        if node.kind == "concatenate" and (slices := makers_of(node, "slice")):
            return _of_joined_slices(node, *slices)
        if node.kind == "add_any" and (pads := makers_of(node, "pad")):
            return _of_padded_pieces(node, pads)
    return node


def _of_joined_slices(join: Node, end: Node, start: Node) -> Node:
    """An array's end, and then its start."""
    source, d = end.inputs[0], joined_dimension(join)
    cut = end.params["start_indices"][d]
    plain = all(set(strides_of(piece)) == {1} for piece in (end, start))
    meet = (start.params["start_indices"][d], start.params["limit_indices"][d]) == (0, cut)
    if plain and meet and start.inputs[0] is source and source.shape == join.output.shape:
        return _roll(join, (source,), d, cut)
    return join


def _of_padded_pieces(total: Node, pads: list[Node]) -> Node:
    """The two pieces of a split, each padded with zeros into the other's end of the array."""
    pad_of = {pad.inputs[0]: pad for pad in pads}
    split = pads[0].inputs[0].node
    if split is None or split.kind != "split" or split.refusal or set(split.outputs) != set(pad_of):
        return total
    source, d = split.inputs[0], split.params["axis"]
    if len(pad_of) != 2 or source.shape != total.output.shape:
        return total
    start, end = split.outputs
    cut = start.shape[d]
    if _only_moves(pad_of[end], d, 0) and _only_moves(pad_of[start], d, end.shape[d]):
        return _roll(total, (source, pad_of[end].inputs[1]), d, cut)
    return total


def _only_moves(pad: Node, dimension: int, distance: int) -> bool:
    """Whether it places its operand so far along one dimension, among positive zeros."""
    filler, config = constant_in(pad.inputs[1]), pad.params["padding_config"]
    places = [(distance if d == dimension else 0, 0) for d in range(len(config))]
    is_zero = filler is not None and not any(filler.tobytes())
    return is_zero and [(low, gap) for low, _, gap in config] == places


def _roll(node: Node, inputs: tuple[Var, ...], dimension: int, start: int) -> Node:
    return replace(
        node, kind="roll", inputs=inputs, params={"dimension": dimension, "start": start}
    )
