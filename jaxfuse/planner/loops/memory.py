"""Carries too large for registers, of which a step writes a few slices: `y.at[i].set(...)`.

Such a carry lives in the buffer of its final value. A step does all its loads before its stores,
so it reads what the steps before have left there.
"""

import itertools
import math
from collections.abc import Sequence

from jaxfuse.ir.affine import ZERO, Axis, Position, Step, along, unflatten
from jaxfuse.ir.plan import Load, Loop, Store, Value, axes_of, extent_of, postorder
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Refusal
from jaxfuse.planner.loops.body import State
from jaxfuse.planner.loops.lanes import Layout
from jaxfuse.planner.rules.evaluator import Evaluator
from jaxfuse.planner.rules.indexing import windows


class InMemory:
    def __init__(self, layout: Layout, evaluator: Evaluator) -> None:
        self.layout, self.evaluator = layout, evaluator

    def write(self, loop: Loop, stacked: Sequence[Value]) -> tuple[list[Loop], list[Store]]:
        """The loops that copy initial values in, where they matter, and all the stores."""
        updates = {state: self._updates(state, loop.step) for state in self.layout.in_memory}
        stores = [store for some in updates.values() for store in some]
        roots = [*loop.body, *stacked, *(value for store in stores for value in store.operands)]
        read = {value.buffer for value in postorder(roots) if isinstance(value, Load)}
        copies: dict[Loop, Store] = {}
        for state, some in updates.items():
            is_read = state.final.buffer in read
            coordinates = self.layout.coordinates[state.current]
            if is_read and any(along(axis) not in coordinates for axis in self.layout.lanes):
                reason = "it reads back an array that all lanes share and the loop changes"
                raise Refusal(reason, self.layout.in_memory[state][0])
            if is_read or loop.condition or not _fills(some, loop.step):
                step, store = self._copy_of_init(state)
                copies[Loop(step)] = store
        return list(copies), [*copies.values(), *stores]

    def _updates(self, state: State, step: Step) -> list[Store]:
        coordinates = self.layout.coordinates[state.current]
        own = tuple(c or ZERO for c in coordinates)
        positions: dict[Position, None] = {}
        for update in self.layout.in_memory[state]:
            for window, _ in self.evaluator.run(windows(self.evaluator.values, update, own)):
                spans = zip(coordinates, window.corner, window.sizes, strict=True)
                choices = [[c] if c else [start + k for k in range(n)] for c, start, n in spans]
                if len(positions) + math.prod(map(len, choices)) > limits.LOOP_STATE:
                    reason = f"a lane would write more than {limits.LOOP_STATE} values a step"
                    raise Refusal(reason, update)
                positions |= dict.fromkeys(itertools.product(*choices))
        values = {at: self.evaluator.value(state.next, at) for at in positions}
        return [
            Store(state.final.buffer, at, v, axes_of(at) | step.axes) for at, v in values.items()
        ]

    def _copy_of_init(self, state: State) -> tuple[Step, Store]:
        coordinates = self.layout.coordinates[state.current]
        shape = [n for c, n in zip(coordinates, state.init.shape, strict=True) if c is None]
        step = Step(math.prod(shape))
        local = iter(unflatten(along(step), shape))
        at = tuple(c or next(local) for c in coordinates)
        return step, Store(
            state.final.buffer, at, self.evaluator.value(state.init, at), axes_of(at)
        )


def _fills(stores: Sequence[Store], step: Step) -> bool:
    """Whether the steps write every element: no two the same one, and as many as there are."""
    # Distinct positions that differ only in their constants never meet.
    patterns = {tuple(ZERO if c.is_constant else c for c in store.position) for store in stores}
    if len(patterns) > 1:
        return False
    forward, backward = along(step), step.extent - 1 - along(step)
    varying = [forward if c == backward else c for c in patterns.pop() if c != ZERO]
    plain = varying.count(forward) == 1 and all(isinstance(c.atom, Axis) for c in varying)
    return plain and stores[0].buffer.size == sum(extent_of(store.axes) for store in stores)
