"""A block's shared memory: the arrays that its teams publish, and the weights that they stash."""

from collections.abc import Hashable, Iterable, Sequence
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
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import Load, SharedBuffer, Value


class _Vector(NamedTuple):
    """Weights that one access moves."""

    weights: Sequence[Value]
    array: s.Array
    start: Affine


class SharedMemory:
    def __init__(self, plan: Plan, builder: Builder, lanes: Share, row: Share) -> None:
        self.builder, self.lanes, self.row = builder, lanes, row
        self.allocations: list[s.Allocate] = []
        self._bytes = 0
        self._copies: dict[tuple[SharedBuffer, Point], s.Array] = {}
        self._vectors: dict[Hashable, list[Load]] = {}
        self._places: dict[Value, _Vector] = {}
        self.stashed: set[Value] = set()  # so far
        for load in (load for load in plan.loads if isinstance(load.buffer, SharedBuffer)):
            self._vectors.setdefault(_vector_of(load), []).append(load)

    def _allocate(self, dtype: np.dtype, size: int, scope: Scope, is_stash: bool) -> s.Array:
        array = s.Array(dtype, size, None, True, scope, is_in_shared_memory=True, is_stash=is_stash)
        self.allocations.append(s.Allocate(array, s.Shared(self._bytes)))
        self._bytes += size * dtype.itemsize
        return array

    # ---- Published arrays ----

    def array(self, buffer: SharedBuffer, point: Point) -> s.Array:
        """Each step of an unrolled iteration has its own, so that it need not wait for readers."""
        if (buffer, point) not in self._copies:
            size = self._stride(buffer) * self.lanes.spread.threads
            scope = Scope.of(self.row.spread.threads, self.row.spread.blocks)
            self._copies[buffer, point] = self._allocate(buffer.dtype, size, scope, is_stash=False)
        return self._copies[buffer, point]

    def start(self, buffer: SharedBuffer) -> Affine:
        """Of this team's part."""
        return self.lanes.thread * self._stride(buffer)

    def _stride(self, buffer: SharedBuffer) -> int:
        """An odd number of wide accesses puts the teams of a warp into different banks."""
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
        array = self._allocate(dtype, ceil_div(len(weights), width) * width * owners, scope, True)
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
