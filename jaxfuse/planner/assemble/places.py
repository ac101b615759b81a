"""The storage classes: how the elements that a thread has of an array are read and written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxfuse.ir.affine import ZERO, Affine, Axis, Position, Step, along
from jaxfuse.ir.values import (
    NO_DATA,
    AfterLoop,
    Buffer,
    Carry,
    Final,
    LocalBuffer,
    Loop,
    SharedBuffer,
    StepStart,
    Store,
    Temporary,
    Value,
    axes_of,
    extent_of,
    steps_in,
)
from jaxfuse.planner.assemble.sharing import Neighbours
from jaxfuse.planner.mapping.mapping import Placement
from jaxfuse.planner.mapping.teams import Team, padded
from jaxfuse.planner.rules.evaluator import foreign
from jaxfuse.planner.rules.values import Values

Reader = Callable[[Position], Value]


@dataclass(frozen=True)
class InRegisters:
    values: Values
    placement: Placement
    elements: Mapping[Position, Value]
    team: Team | None = None  # if its threads may read each other's elements

    @cached_property
    def _neighbours(self) -> Reader:
        team = self.team
        return Neighbours(self.values, team, self.placement, self.elements) if team else foreign

    def __call__(self, position: Position) -> Value:
        """An element. A computed index among the thread's own becomes a chain of selects."""
        if position in self.elements:
            return self.elements[position]
        if not self.placement.is_in_team(position):
            return foreign(position)
        if self.placement.within(position) is None:
            return self._neighbours(position)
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
    """A result holds all of an array, a shared buffer a team's part, a local one a thread's."""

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

    @staticmethod
    def shared(
        values: Values, placement: Placement, dtype: np.dtype, around: frozenset[Axis]
    ) -> "InMemory":
        axes = around.union(*(c.axes for c in placement.coordinates if isinstance(c, Affine)))
        shape = padded(placement.own(placement.shape), dtype)
        return InMemory(values, placement, SharedBuffer(shape, dtype, axes - steps_in(axes)))

    @property
    def owners(self) -> frozenset[Axis]:
        """The axes along which threads have different parts."""
        if isinstance(self.buffer, Temporary):
            return self.buffer.owners
        return self.placement.axes

    def after(self, loop: Loop, around: frozenset[Axis]) -> AfterLoop:
        return AfterLoop(NO_DATA, self.owners | around, loop)

    def reader(self, moment: StepStart | AfterLoop) -> Reader:
        def read(position: Position) -> Value:
            if (at := self._in_buffer(position)) is None:
                return foreign(position)
            return self.values.load(self.buffer, at, moment)

        return read

    def after_loop(self, loop: Loop, around: frozenset[Axis]) -> Reader:
        """What is in a result's buffer may have been written by another thread."""
        is_temporary = isinstance(self.buffer, Temporary)
        return self.reader(self.after(loop, around)) if is_temporary else foreign

    def stores(self, elements: Mapping[Position, Value], around: frozenset[Axis]) -> list[Store]:
        stores = []
        for at, value in elements.items():
            place = self._in_buffer(at)
            assert place is not None, "a thread writes only its own elements"
            stores.append(Store(self.buffer, place, value, axes_of(at) | self.owners | around))
        return stores

    def _in_buffer(self, position: Position) -> Position | None:
        """None if the thread has no way to that element."""
        placement = self.placement
        if isinstance(self.buffer, SharedBuffer):
            return placement.own(position) if placement.is_in_team(position) else None
        within = placement.within(position)
        return within if within is None or isinstance(self.buffer, LocalBuffer) else position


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
