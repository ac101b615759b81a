"""Refreshes the state of a tile's ghosts from the threads that own it, through global memory."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import ALWAYS
from jaxfuse.codegen.lowering.builder import holds, negated
from jaxfuse.codegen.lowering.shared_memory import SharedMemory
from jaxfuse.codegen.lowering.tiles import TileShare
from jaxfuse.ir.dtypes import BOOL, I32
from jaxfuse.ir.gpu import WIDEST_ACCESS
from jaxfuse.ir.ops import OPS


class Ghosts:
    """Of one loop. All threads of a team count its steps alike, so all refresh them or none."""

    def __init__(
        self, tile: TileShare, memory: SharedMemory, state: list[s.Variable], period: int
    ) -> None:
        self.tile, self.builder, self.period = tile, tile.builder, period
        self.places: Mapping[s.Variable, s.Access] = dict(_places(tile, memory, state))
        self.age = self.builder.variable(I32, _literal(0), "age")  # in steps

    def before(self, steps: int) -> None:
        """Refreshes them if they would not last for so many more steps."""
        builder = self.builder
        is_due = s.Call((self.age, _literal(self.period - steps)), OPS["gt"], BOOL)
        with builder.branch(builder.let(BOOL, is_due)):
            self.refresh()
            builder.add(s.Assign(self.age, _literal(0)))
        builder.add(s.Assign(self.age, s.Call((self.age, _literal(steps)), OPS["add"], I32)))

    def refresh(self) -> None:
        builder, places = self.builder, self.places
        inner, owned, reached = (holds(builder.guards(self.tile.within(n))) for n in (-1, 0, 1))
        builder.add(s.GhostBarrier.BEFORE_STORES)
        with builder.branch(self._between(inner, owned)):
            values = [builder.let(variable.type, variable) for variable in places]
            builder.body += (s.Store(at, (x,)) for at, x in zip(places.values(), values))
        builder.add(s.GhostBarrier.BEFORE_LOADS)
        with builder.branch(self._between(owned, reached)):
            loaded = [s.Register(variable.type, "m") for variable in places]
            builder.body += map(s.Load, loaded, places.values())
            builder.body += map(s.Assign, places, loaded)
        builder.add(s.GhostBarrier.AFTER_LOADS)

    def _between(self, inner: s.Operand, outer: s.Operand) -> s.Operand:
        return self.builder.let(BOOL, s.Logical((outer, negated(inner)), s.Logical.Kind.ALL))


def _places(
    tile: TileShare, memory: SharedMemory, state: list[s.Variable]
) -> Iterator[tuple[s.Variable, s.Access]]:
    """Neighbouring threads get neighbouring vectors."""
    for dtype in dict.fromkeys(variable.type for variable in state):
        assert isinstance(dtype, np.dtype)
        alike = [variable for variable in state if variable.type == dtype]
        width = math.gcd(len(alike), WIDEST_ACCESS // dtype.itemsize)
        array, start = memory.in_scratch(dtype, len(alike) * tile.points, holds_ghosts=True)
        for number, variable in enumerate(alike):
            vector, k = divmod(number, width)
            offset = start + (tile.number + vector * tile.points) * width + k
            yield variable, s.Access(array, offset, (ALWAYS,))


def _literal(steps: int) -> s.Literal:
    return s.Literal.of(np.int32(steps))
