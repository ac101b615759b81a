"""The arrays that teams publish, and the weights that they stash.

They are in a block's shared memory, but for what the blocks of a grid read of each other's.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import ALWAYS
from jaxfuse.codegen.lowering.builder import Builder
from jaxfuse.codegen.lowering.points import Point, Share
from jaxfuse.ir.affine import ZERO, Affine
from jaxfuse.ir.gpu import WIDEST_ACCESS
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import round_up
from jaxfuse.ir.values import Buffer, Load, SharedBuffer, Store, Value
from jaxfuse.launch.halos import halos_of
from jaxfuse.launch.schedule import Schedule
from jaxfuse.launch.scratch import reserved_scratch


class _Vector(NamedTuple):
    """Weights that one access moves."""

    weights: Sequence[Value]
    array: s.Array
    start: Affine


Place = tuple[s.Array, Affine]
"""An array, and the start of this team's part."""


class SharedMemory:
    def __init__(
        self, plan: Plan, schedule: Schedule, builder: Builder, lanes: Share, row: Share
    ) -> None:
        self.builder, self.lanes, self.row, self.scope = builder, lanes, row, plan.scope
        self.mirrored = {plan.shared_buffers[number] for number in schedule.mirrored}
        self.allocations: list[s.Allocate] = []
        self._bytes, self._scratch_bytes = 0, reserved_scratch(plan, schedule)
        self._copies: dict[tuple[Hashable, Point, Scope], Place] = {}
        self._vectors: dict[Hashable, list[Load]] = {}
        self._places: dict[Value, _Vector] = {}
        self.stashed: set[Value] = set()  # so far
        near = halos_of(plan).near
        self.read_near = {load.buffer for load in near}  # within a tile
        self.far_loads: dict[Buffer, list[Load]] = {}  # all others
        for load in (load for load in plan.loads if isinstance(load.buffer, SharedBuffer)):
            self._vectors.setdefault(_vector_of(load), []).append(load)
            if load not in near:
                self.far_loads.setdefault(load.buffer, []).append(load)

    def _allocate(
        self, dtype: np.dtype, size: int, scope: Scope, *, is_stash: bool = False
    ) -> s.Array:
        array = s.Array(
            dtype,
            size,
            is_rewritten=True,
            shared_by=scope,
            is_in_shared_memory=True,
            is_stash=is_stash,
        )
        self.allocations.append(s.Allocate(array, s.Shared(self._bytes)))
        self._bytes += round_up(array.nbytes, WIDEST_ACCESS)
        return array

    def in_scratch(self, dtype: np.dtype, size: int, holds_ghosts: bool = False) -> Place:
        """An array for each team of a grid."""
        stride = round_up(size * dtype.itemsize, WIDEST_ACCESS) // dtype.itemsize
        size = stride * self.lanes.spread.blocks
        array = s.Array(
            dtype, size, is_rewritten=True, shared_by=Scope.GRID, holds_ghosts=holds_ghosts
        )
        self.allocations.append(s.Allocate(array, s.GridScratch(self._scratch_bytes)))
        self._scratch_bytes += array.nbytes
        return array, self.lanes.block * stride

    def _once(self, key: Hashable, point: Point, dtype: np.dtype, size: int, scope: Scope) -> Place:
        """Each step of an unrolled iteration has its own, so that it need not wait for readers."""
        if (key, point, scope) not in self._copies:
            if scope is Scope.GRID:
                place = self.in_scratch(dtype, size)
            else:
                array = self._allocate(dtype, size * self.lanes.spread.threads, scope)
                place = array, self.lanes.thread * size
            self._copies[key, point, scope] = place
        return self._copies[key, point, scope]

    # ---- Published arrays ----

    def written(self, buffer: SharedBuffer, point: Point) -> Place:
        return self._once(buffer, point, buffer.dtype, self._team_stride(buffer), self.scope)

    def read(self, buffer: SharedBuffer, point: Point) -> Place:
        scope = Scope.BLOCK if buffer in self.mirrored else self.scope
        return self._once(buffer, point, buffer.dtype, self._team_stride(buffer), scope)

    def in_tile(self, buffer: Buffer, point: Point) -> s.Array:
        """An element for each thread of the block."""
        return self._once(buffer, point, buffer.dtype, self.row.spread.threads, Scope.BLOCK)[0]

    def for_totals(self, reduction: Value, point: Point, count: int, scope: Scope) -> Place:
        return self._once(reduction, point, reduction.dtype, count, scope)

    def may_be_read(self, store: Store) -> Iterator[Affine]:
        """Checks that some load may read an element. For `u[0]`, a grid so writes just that one."""
        loads = self.far_loads.get(store.buffer, ()) if self.scope is Scope.GRID else ()
        for at, read in zip(store.position, zip(*(load.position for load in loads))):
            yield from (at - min(c.lo for c in read), max(c.hi for c in read) - at)

    def mirror(self, published: Iterable[tuple[SharedBuffer, Point]]) -> None:
        """The block's threads copy what a grid has published. One wait then brings in all of it."""
        builder, threads, stores = self.builder, self.row.spread.threads, []
        for buffer, point in (each for each in published if each[0] in self.mirrored):
            (source, start), (copy, _) = self.written(buffer, point), self.read(buffer, point)
            width = WIDEST_ACCESS // buffer.dtype.itemsize
            for first, k in product(range(0, buffer.size, threads * width), range(width)):
                at, value = self.row.thread * width + first + k, s.Register(buffer.dtype, "m")
                guards = (builder.guards([buffer.size - 1 - at]),)
                builder.add(s.Load(value, s.Access(source, start + at, guards)))
                stores.append(s.Store(s.Access(copy, at, guards), (value,)))
        builder.body += stores

    def _team_stride(self, buffer: SharedBuffer) -> int:
        """From one team's copy to the next: an odd number of wide accesses, for different banks."""
        width = WIDEST_ACCESS // buffer.dtype.itemsize
        return (buffer.size // width | (self.lanes.spread.threads > 1)) * width

    def beside(self, load: Load) -> list[Load]:
        """The loads that one wide access can serve along with this one."""
        return self._vectors[_vector_of(load)]

    # ---- The stash ----

    def set_aside(self, weights: Sequence[Value], are_common: bool) -> None:
        """Neighbouring threads get neighbouring vectors. Common weights are there once a block."""
        if not weights:
            return
        teams, threads, dtype = self.lanes.spread.threads, self.row.spread.threads, weights[0].dtype
        thread = self.row.thread + (ZERO if are_common else self.lanes.thread * threads)
        owners, width = threads * (1 if are_common else teams), WIDEST_ACCESS // dtype.itemsize
        scope = Scope.BLOCK if are_common and teams > 1 else Scope.THREAD
        array = self._allocate(dtype, round_up(len(weights), width) * owners, scope, is_stash=True)
        for first in range(0, len(weights), width):
            vector = _Vector(weights[first : first + width], array, thread * width + first * owners)
            self._places |= dict.fromkeys(vector.weights, vector)

    def stash(self, operands: Iterable[tuple[Value, s.Operand]]) -> None:
        for weight, operand in operands:
            weights, array, start = self._places[weight]
            self.stashed.add(weight)
            is_first = [-self.lanes.thread] if array.shared_by is Scope.BLOCK else []
            access = s.Access(
                array, start + weights.index(weight), (self.builder.guards(is_first),)
            )
            self.builder.add(s.Store(access, (operand,)))

    def reloaded(self, weight: Value, when: Hashable) -> s.Operand:
        """It is loaded with the others of its vector, once for each value of `when`."""
        bound, (weights, array, start) = self.builder.bound, self._places[weight]
        if (array, weight, when) not in bound:
            for number, each in enumerate(weights):
                bound[array, each, when] = target = s.Register(each.dtype, "w")
                self.builder.add(s.Load(target, s.Access(array, start + number, (ALWAYS,))))
        return bound[array, weight, when]


def _vector_of(load: Load) -> Hashable:
    first, width = load.offset.offset, WIDEST_ACCESS // load.dtype.itemsize
    return load.after, load.buffer, load.offset - first, first // width, load.operands
