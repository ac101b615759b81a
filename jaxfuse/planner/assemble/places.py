"""The storage classes: how the elements that a thread has of an array are read and written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxfuse.ir.affine import ZERO, Axis, Position, Step, along
from jaxfuse.ir.plan import (
    NO_DATA,
    AfterLoop,
    Buffer,
    Carry,
    Final,
    LocalBuffer,
    Loop,
    StepStart,
    Store,
    Value,
    axes_of,
    extent_of,
    steps_in,
)
from jaxfuse.planner.mapping.mapping import Placement
from jaxfuse.planner.rules.evaluator import foreign
from jaxfuse.planner.rules.values import Values

Reader = Callable[[Position], Value]


@dataclass(frozen=True)
class InRegisters:
    values: Values
    placement: Placement
    elements: Mapping[Position, Value]

    def __call__(self, position: Position) -> Value:
        """An element. A computed index becomes a chain of selects."""
        if position in self.elements:
            return self.elements[position]
        if self.placement.within(position) is None:
            return foreign(position)
        chosen: Value | None = None
        for at, element in self.elements.items():
            gaps = [a - b for a, b in zip(position, at, strict=True)]
            if all(gap.lo <= 0 <= gap.hi for gap in gaps):
                hit = self.values.holds(check for gap in gaps for check in (gap, -gap))
                chosen = self.values.select(hit, element, chosen or element)
        return chosen or next(iter(self.elements.values()))

    @property
    def carries(self) -> list[Carry]:
        return [element for element in self.elements.values() if isinstance(element, Carry)]

    def after_loop(self, loop: Loop, _: frozenset[Axis]) -> Reader:
        finals = (Final(c.dtype, c.axes - {loop.step}, loop, c) for c in self.carries)
        return replace(self, elements=dict(zip(self.elements, finals, strict=True)))


@dataclass(frozen=True)
class InMemory:
    """A result's buffer holds all of an array, and a local one only the thread's part."""

    values: Values
    placement: Placement
    buffer: Buffer

    @staticmethod
    def local(
        values: Values, placement: Placement, dtype: np.dtype, around: frozenset[Axis]
    ) -> "InMemory":
        axes = placement.axes | around
        buffer = LocalBuffer(placement.extents, dtype, axes - steps_in(axes))
        return InMemory(values, placement, buffer)

    @property
    def owners(self) -> frozenset[Axis]:
        """The axes along which threads have different parts."""
        if isinstance(self.buffer, LocalBuffer):
            return self.buffer.owners
        return self.placement.axes

    def after(self, loop: Loop, around: frozenset[Axis]) -> AfterLoop:
        return AfterLoop(NO_DATA, self.owners | around, loop)

    def reader(self, moment: StepStart | AfterLoop) -> Reader:
        def read(position: Position) -> Value:
            if self.placement.within(position) is None:
                return foreign(position)
            return self.values.load(self.buffer, self._in_buffer(position), moment)

        return read

    def after_loop(self, loop: Loop, around: frozenset[Axis]) -> Reader:
        """What is in a result's buffer may have been written by another thread."""
        is_local = isinstance(self.buffer, LocalBuffer)
        return self.reader(self.after(loop, around)) if is_local else foreign

    def stores(self, elements: Mapping[Position, Value], around: frozenset[Axis]) -> list[Store]:
        return [
            Store(self.buffer, self._in_buffer(at), value, axes_of(at) | self.owners | around)
            for at, value in elements.items()
        ]

    def _in_buffer(self, position: Position) -> Position:
        return self.placement.own(position) if isinstance(self.buffer, LocalBuffer) else position


def fills(stores: Sequence[Store], step: Step) -> bool:
    """Whether the steps write every element of a result: no two the same, and as many as it has."""
    # Distinct positions that differ only in their constants never meet.
    patterns = {tuple(ZERO if c.is_constant else c for c in store.position) for store in stores}
    if len(patterns) != 1 or isinstance(stores[0].buffer, LocalBuffer):
        return False
    forward, backward = along(step), step.extent - 1 - along(step)
    varying = [forward if c == backward else c for c in patterns.pop() if c != ZERO]
    plain = len(set(varying)) == len(varying) and all(isinstance(c.atom, Axis) for c in varying)
    return (
        plain
        and forward in varying
        and stores[0].buffer.size == sum(extent_of(s.axes) for s in stores)
    )
