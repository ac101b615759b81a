"""The order of a plan's reads and writes. Both back ends follow it, and define none of their own.

Values have no order but that of their operands. A load from an array that the plan writes names,
as its `after`, the moment whose memory it reads. What remains is to keep a store from overtaking
such a load, or another store. So each step of a loop

1. computes all its values, and with them runs the inner loops whose results those need;
2. runs its other inner loops that store, in the plan's order;
3. does its own stores, in the plan's order.

Only 2 and 3 may overwrite what the step reads, and by then nothing is left to read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from jaxfuse.ir.affine import Axis, Step
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import (
    AfterLoop,
    Buffer,
    LocalBuffer,
    Loop,
    Published,
    Reduce,
    StepStart,
    Store,
    Value,
    innermost_step,
    postorder,
)


@dataclass
class Effects:
    """What one step writes, or with no step what the plan does outside its loops."""

    loops: list[Loop] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


class Order:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._effects: dict[Step | None, Effects] = {None: Effects()}
        self._effects |= {loop.step: Effects() for loop in plan.loops}
        self._inputs: dict[Step, dict[Value, None]] = {loop.step: {} for loop in plan.loops}
        for store in plan.stores:
            self._effects[innermost_step(store.axes)].stores.append(store)
        storing = {axis for store in plan.stores for axis in store.axes}
        for loop in plan.loops:
            if loop.step in storing:
                self._effects[loop.step.parent].loops.append(loop)
        for step, operands in self._uses() if plan.loops else ():
            for operand in operands:
                self._enter(operand, step)

    @cached_property
    def rounds(self) -> dict[Value, tuple[int, int]]:
        """The longest chain of barriers that each value waits for, and then of shuffles."""
        found: dict[Value, tuple[int, int]] = {}
        for value in self._plan.values:
            found[value] = max((self._after(x, *found[x]) for x in value.operands), default=(0, 0))
        return found

    def _after(self, value: Value, barriers: int, shuffles: int) -> tuple[int, int]:
        is_wide = isinstance(value, Reduce) and self._plan.spans_warps(value)
        if is_wide or isinstance(value, Published):
            return barriers + 1, 0
        return barriers, shuffles + isinstance(value, Reduce | AfterLoop)

    def effects(self, step: Step | None) -> Effects:
        return self._effects[step]

    def inputs(self, loop: Loop) -> Iterable[Value]:
        """The values from outside a loop that it uses, at any depth."""
        return self._inputs[loop.step]

    def reads(self, loop: Loop) -> list[Value]:
        """All that a step must have computed before it writes."""
        effects = self._effects[loop.step]
        stored = (value for store in effects.stores for value in store.operands)
        return [*loop.nexts, *stored, *(v for inner in effects.loops for v in self.inputs(inner))]

    def prerequisites(
        self, roots: Iterable[Value], is_missing: Callable[[Value], bool]
    ) -> Iterator[Value]:
        """The missing values that `roots` need, in order. A loop is one value, after its inputs."""

        def operands(value: Value) -> Iterable[Value]:
            return self.inputs(value.loop) if isinstance(value, AfterLoop) else value.operands

        return filter(is_missing, postorder(roots, is_missing, operands))

    def _uses(self) -> Iterator[tuple[Step | None, Iterable[Value]]]:
        """Values, with the loop that they are used in."""
        for loop in self._plan.loops:
            yield loop.step, (*loop.after, *loop.inits)
        for value in self._plan.values:
            if not isinstance(value, AfterLoop):
                yield innermost_step(value.axes), value.operands
        for loop in self._plan.loops:
            yield loop.step, loop.body
        for store in self._plan.stores:
            yield innermost_step(store.axes), store.operands

    def _enter(self, value: Value, step: Step | None) -> None:
        """Make a value an input of each loop between its own place and a use in `step`."""
        while step is not None and step not in value.axes:
            self._inputs[step][value] = None
            step = step.parent


def rewritten_buffers(plan: Plan) -> set[Buffer]:
    """Those of which a loop may write an element twice, or read one back. A scan's `ys` are not."""
    uses = Counter(store.buffer for store in plan.stores)
    uses.update(load.buffer for load in plan.loads if load.after)
    return {
        store.buffer
        for store in plan.stores
        if innermost_step(store.axes) and (uses[store.buffer] > 1 or not _is_injective(store))
    }


def temporaries_of(plan: Plan) -> dict[Step | None, list[LocalBuffer]]:
    """The local buffers that each step fills anew, and that nothing outside it reads."""
    around: dict[Buffer, frozenset[Axis]] = {}
    uses = [(store.buffer, store.axes) for store in plan.stores]
    for load in plan.loads:
        if moment := load.after:
            carried = {innermost_step(moment.axes)} if isinstance(moment, StepStart) else set()
            uses.append((load.buffer, moment.axes - carried))
    for buffer, axes in uses:
        around[buffer] = around.get(buffer, axes) & axes
    found: dict[Step | None, list[LocalBuffer]] = {}
    for local in plan.local_buffers:
        found.setdefault(innermost_step(around[local]), []).append(local)
    return found


def _is_injective(store: Store) -> bool:
    """Whether each axis has a coordinate to itself, so that no two points meet in an element."""
    return store.axes <= {atom for at in store.position if len(at.terms) == 1 for atom in at.terms}
