"""Recognises a stack of shifted slices of one array, such as the taps of a filter.

Together they are one view, in which the number of a slice gives its shift. As pieces, each element
would have to choose among all of them.
"""

from dataclasses import replace

import numpy as np

from jaxfuse.planner.graph.nodes import Node, makers_of
from jaxfuse.planner.rules.views import strides_of

FEWEST_WINDOWS = 8  # below which a select for each costs less than finding the shift

Shift = tuple[int, tuple[int, ...]]
"""How many windows lie side by side, and how far each is from the one before."""


def as_windows(stack: Node) -> Node:
    """The node, as windows if that is what it computes."""
    if stack.kind != "stack" or stack.refusal or stack.is_sharded:
        return stack
    slices = makers_of(stack, "slice")
    views = {(each.inputs[0], strides_of(each)) for each in slices}
    if len(slices) < FEWEST_WINDOWS or len(views) > 1:
        return stack
    ((source, strides),) = views
    starts = [each.params["start_indices"] for each in slices]
    if (shifts := _shifts(np.array(starts, np.int64))) is None:
        return stack
    params = {"axis": stack.params["axis"], "start": starts[0], "strides": strides}
    return replace(stack, kind="windows", inputs=(source,), params=params | {"shifts": shifts})


def _shifts(starts: np.ndarray) -> tuple[Shift, ...] | None:
    """Those of the nested loops that would list the rows of `starts`, from the outermost."""
    if len(starts) == 1:
        return ()
    steps = np.diff(starts, axis=0)
    count = 1 + int(np.cumprod((steps == steps[0]).all(1)).sum())
    firsts = starts[::count]
    listed = firsts[:, None] + np.arange(count)[:, None] * steps[0]
    if not np.array_equal(np.concatenate(listed), starts) or (outer := _shifts(firsts)) is None:
        return None
    return (*outer, (count, tuple(steps[0].tolist())))
