"""Lowers the values and stores of a plan for the points that one thread owns.

A value is emitted once for each point that it differs at, with the point's coordinates put in for
the axes. Each access is of one element.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import ALWAYS
from jaxfuse.codegen.lowering.across_warps import AcrossWarps, Total
from jaxfuse.codegen.lowering.builder import holds
from jaxfuse.codegen.lowering.extrema import op_to_emit
from jaxfuse.codegen.lowering.folding import folded
from jaxfuse.codegen.lowering.lazy_operands import Column, LazyOperands
from jaxfuse.codegen.lowering.ordering import with_fast_paths_together, with_shared_loads_used_up
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.shared_memory import SharedMemory
from jaxfuse.codegen.lowering.stand_ins import StandIns
from jaxfuse.codegen.lowering.tiles import TileShare
from jaxfuse.ir.affine import Affine, Atom, Axis, Step
from jaxfuse.ir.dtypes import BOOL, U32, is_exact
from jaxfuse.ir.order import Order
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import (
    AfterLoop,
    Apply,
    Buffer,
    Computed,
    Const,
    Index,
    Load,
    LocalBuffer,
    NonNegative,
    Published,
    Reduce,
    SharedBuffer,
    StepStart,
    Store,
    Table,
    Temporary,
    Value,
    postorder,
)
from jaxfuse.launch.halos import halos_of

BATCH = 8  # points computed side by side: enough to fill the pipelines, and few registers
LOADS_AHEAD = 96  # elements asked for before the first is used

Collective = Reduce | AfterLoop | Published
Finish = Callable[[Value, Sequence[Point]], None]
"""Emits a value that needs other points first: a reduction, or the end of a loop."""


class Thread:
    def __init__(self, plan: Plan, shared: SharedMemory, finish: Finish) -> None:
        builder, lanes, row = shared.builder, shared.lanes, shared.row
        self.builder, self.order, self.lanes, self.row = builder, Order(plan), lanes, row
        self.finish, self.is_in_team = finish, plan.team is not None
        self.plan, self.shared, self.halos = plan, shared, halos_of(plan)
        self.stand_ins = StandIns(builder, lanes.thread + row.thread, lanes.block + row.block)
        self.arrays: dict[tuple[Buffer, Point], s.Array] = {}  # a local one for each of its owners
        self.lazy: LazyOperands | None = None  # if the schedule has branches
        self.steps: dict[Step, list[Affine]] = {}  # of each open loop: those of this iteration

    def points(self, steps: Iterable[int] = (0,)) -> list[Point]:
        return [Point(i, j, t) for t in steps for i in self.lanes.slots for j in self.row.slots]

    def batches(self, points: Sequence[Point]) -> Iterator[list[Point]]:
        """The points in batches that split no group of neighbours."""
        groups: dict[tuple[int, int], list[Point]] = {}
        for point in points:
            group = point.lane // self.lanes.spread.width, point.row // self.row.spread.width
            groups.setdefault(group, []).append(point)
        batch: list[Point] = []
        for members in groups.values():
            batch += members
            if len(batch) >= BATCH:
                yield batch
                batch = []
        if batch:
            yield batch

    def distinct(self, axes: frozenset[Axis], points: Iterable[Point]) -> list[Point]:
        """One point for each value that something varying over `axes` takes."""
        lane, row, step = self._varies(axes)
        return list({Point(p.lane * lane, p.row * row, p.step * step): None for p in points})

    def _varies(self, axes: frozenset[Axis]) -> tuple[bool, bool, bool]:
        by_step = any(len(unrolled) > 1 and step in axes for step, unrolled in self.steps.items())
        return not axes.isdisjoint(self.lanes.axes), not axes.isdisjoint(self.row.axes), by_step

    def _key(self, value: Value, point: Point) -> Hashable:
        lane, row, step = self._varies(value.axes)
        return value, point.lane * lane, point.row * row, point.step * step

    def operand(self, value: Value, point: Point) -> s.Operand:
        if isinstance(value, Const):
            return s.Literal.of(value.scalar)
        return self.builder.bound[self._key(value, point)]

    def bind(self, value: Value, point: Point, operand: s.Operand) -> None:
        self.builder.bound[self._key(value, point)] = operand

    def missing(self, value: Value, points: Iterable[Point]) -> list[Point]:
        if isinstance(value, Const | StepStart):
            return []
        bound = self.builder.bound
        return [p for p in self.distinct(value.axes, points) if (value, *p) not in bound]

    # ---- Values ----

    def evaluate(self, roots: Iterable[Value], points: Sequence[Point]) -> None:
        pending = self.pending(roots, points)
        for collectives in self._rounds(pending, points):
            if self.is_in_team:
                self._prepare(collectives, points)
            # A loop may read what is published just before it.
            for _, run in groupby(collectives, lambda value: isinstance(value, AfterLoop)):
                self._exchange(list(run), points)
        if self.is_in_team:
            due = [value for value in pending if self._is_due(value, points)]
            pending = with_shared_loads_used_up(with_fast_paths_together(due))
        loads = [value for value in reversed(pending) if isinstance(value, Load)]
        for value in pending:
            if isinstance(value, Load):
                loads.pop()
            if not (todo := self.missing(value, points)):
                continue
            if isinstance(value, Load) and isinstance(value.buffer, SharedBuffer):
                self.load(self.shared.beside(value), points)
            elif isinstance(value, Load):
                later = (load for load in reversed(loads) if not load.operands)
                self.load(islice(chain([value], later), max(1, LOADS_AHEAD // len(points))), points)
            elif isinstance(value, Apply):
                self._apply(value, todo)
            else:
                assert isinstance(value, Index), "a carry is used outside its loop"
                for point in todo:
                    self.bind(value, point, self._index(value, point))

    def _rounds(self, pending: Sequence[Value], points: Sequence[Point]) -> list[list[Value]]:
        """The collectives, each after those that it needs, so that a long chain nests no calls.

        A team publishes all that it can before it reads any of that, so that one barrier will do.
        """
        roots = (value for value in pending if isinstance(value, Collective))
        needed = self.order.prerequisites(roots, lambda value: self._is_due(value, points))
        found: list[Value] = [value for value in needed if isinstance(value, Collective)]
        if not self.is_in_team:
            return [found]
        key = self.order.rounds.__getitem__
        return [list(alike) for _, alike in groupby(sorted(found, key=key), key)]

    def _prepare(self, collectives: Sequence[Value], points: Sequence[Point]) -> None:
        """What those of one round exchange is computed together, as it has loads in common."""
        exchanged = (value for value in collectives if not isinstance(value, AfterLoop))
        self.evaluate([operand for value in exchanged for operand in value.operands], points)

    def _exchange(self, collectives: Sequence[Value], points: Sequence[Point]) -> None:
        """Whatever needs a barrier is written before any of it is read."""
        published, totals = list[tuple[SharedBuffer, Point]](), list[Total]()
        for value in (value for value in collectives if self._is_due(value, points)):
            todo = self.missing(value, points)
            if isinstance(value, Published):
                published += ((value.buffer, point) for point in todo)
                self._publish(value, todo)
            elif isinstance(value, Reduce) and self.plan.spans_warps(value):
                totals += (Total(value, p, self.operand(value.operand, p)) for p in todo)
            else:
                self.finish(value, points)
        if totals:
            AcrossWarps(self.plan, self.shared).combine(totals)
        for total in totals:
            self.bind(total.reduction, total.point, total.result)
        self.shared.mirror(published)

    def _publish(self, published: Published, points: Sequence[Point]) -> None:
        self.evaluate(published.operands, points)
        for point in points:
            self.bind(published, point, s.TRUE)
            if published.buffer in self.shared.read_near:
                own = s.Access(
                    self.shared.in_tile(published.buffer, point), self.row.thread, (ALWAYS,)
                )
                value = self.operand(published.stores[0].value, point)
                self.builder.add(s.Store(own, (value,)))
        if published.buffer in self.shared.far_loads:
            self.store(published.stores, points, published)

    def _is_due(self, value: Value, points: Sequence[Point]) -> bool:
        return bool(self.missing(value, points))

    def pending(self, roots: Iterable[Value], points: Sequence[Point]) -> list[Value]:
        def needs_operands(value: Value) -> bool:
            return not isinstance(value, Collective) and self._is_due(value, points)

        return list(postorder(roots, needs_operands))

    def hoist(
        self, roots: Iterable[Value], inner: frozenset[Axis], points: Sequence[Point]
    ) -> None:
        """Emit all that `roots` need and that does not vary over the `inner` axes."""
        found = postorder(
            roots, lambda v: not (v.axes.isdisjoint(inner) or isinstance(v, AfterLoop))
        )
        self.evaluate([value for value in found if value.axes.isdisjoint(inner)], points)

    def _index(self, value: Index, point: Point) -> s.Operand:
        affine = self.resolve(value.affine, point)
        if isinstance(value, NonNegative):
            test = holds(self.builder.guards([affine]))
            return test if isinstance(test, s.Literal) else self.builder.let(BOOL, test, "in")
        if affine.is_constant and is_exact(value.dtype):
            return s.Literal.of(np.int64(affine.offset).astype(value.dtype))
        index: s.Operand = s.IndexOf((), affine)
        if affine.lo >= 0 and affine.hi < 1 << 32 and value.dtype.itemsize == 8:
            index = s.Cast((index,), U32)  # so that the compiler knows the high word
        return self.builder.let(value.dtype, index)

    def _apply(self, value: Apply, points: Sequence[Point]) -> None:
        columns = [self._column(argument, points) for argument in value.arguments]
        marked = self.lazy.marked(value, columns) if self.lazy else columns
        has_fast_path = value.arguments[-1].dtype in value.op.fast_dtypes
        for n, point in enumerate(points):
            if (result := folded(value, [column[n] for column in columns])) is None:
                operands = tuple(column[n] for column in marked)
                if has_fast_path and value.op.name == "div" and not self.plan.loops:
                    operands = operands[0], self._divisor(value.arguments[1], operands[1], point)
                call = s.Call(operands, op_to_emit(value), value.dtype, has_fast_path)
                result = self.builder.let(value.dtype, call)
            self.bind(value, point, result)

    def _divisor(self, value: Value, divisor: s.Operand, point: Point) -> s.Operand:
        """One, past the end of a short row. Its zero would send the warp down the slow path."""
        short = (share.axes for share in (self.lanes, self.row) if share.is_often_padding)
        guards = self.builder.guards(self._inside(value.axes & frozenset().union(*short), point))
        if not guards:
            return divisor
        one = s.Literal.of(value.dtype.type(1))
        return self.builder.let(value.dtype, s.Choice((holds(guards), divisor, one)))

    def _column(self, value: Value, points: Sequence[Point]) -> Column:
        if not self.steps or value not in self.shared.stashed:
            return [self.operand(value, point) for point in points]
        return [self.shared.reloaded(value, (len(self.steps), points[0].step))] * len(points)

    def resolve(self, affine: Affine, point: Point) -> Affine:
        """An index at a point, in terms of the kernel's symbols."""

        def coordinate(atom: Atom) -> Affine:
            if isinstance(atom, Computed):
                return self._symbol(atom, point)
            if isinstance(atom, Step):
                unrolled = self.steps[atom]
                return unrolled[point.step if len(unrolled) > 1 else 0]
            assert isinstance(atom, Axis)
            if atom in self.lanes.axes:
                return self.lanes.coordinates[point.lane][atom]
            return self.row.coordinates[point.row][atom]

        return affine.substitute(coordinate).recombined()

    def _symbol(self, atom: Computed, point: Point) -> Affine:
        value, bound = self.operand(atom.value, point), self.builder.bound
        if isinstance(value, s.Literal):
            return Affine(int(value.scalar))
        if (value, atom.limit) not in bound:
            symbol = self.builder.symbol(value, atom.limit, is_data=True)
            bound[value, atom.limit] = s.IndexOf((), symbol)
        index = bound[value, atom.limit]
        assert isinstance(index, s.IndexOf)
        return index.affine

    # ---- Memory ----

    def array(self, buffer: Buffer, point: Point) -> s.Array:
        return self.arrays[buffer, self._owner(buffer, point)]

    def _owner(self, buffer: Buffer, point: Point, moment: Value | None = None) -> Point:
        """The point that stands for all with the same copy of a buffer."""
        owners = buffer.owners if isinstance(buffer, Temporary) else frozenset()
        return self.distinct(moment.axes if isinstance(moment, Published) else owners, [point])[0]

    def _access(
        self, node: Load | Store, checks: Iterable[Affine], point: Point, moment: Value | None
    ) -> s.Access | None:
        buffer, offset = node.buffer, self.resolve(node.offset, point)
        checks = [*(self.resolve(guard, point) for guard in node.guards), *checks]
        is_steady = isinstance(node, Load) and not isinstance(node.after, StepStart | AfterLoop)
        if self.is_in_team and is_steady:
            offset, checks = self.stand_ins.redirected(offset, checks)
        if (guards := self.builder.guards(checks)) is None:
            return None
        if not isinstance(buffer, SharedBuffer):
            return s.Access(self.array(buffer, point), offset, (guards,))
        place = self.shared.read if isinstance(node, Load) else self.shared.written
        array, start = place(buffer, self._owner(buffer, point, moment))
        return s.Access(array, offset + start, (guards,))

    def load(self, loads: Iterable[Load], points: Sequence[Point]) -> None:
        """All addresses come first, so that the loads stand in one run."""
        wanted = [(x, p, self.access(x, p)) for x in loads for p in self.missing(x, points)]
        for load, point, access in wanted:
            if access is None:
                self.bind(load, point, s.Zero(load.dtype))
            elif isinstance(load.buffer, Table) and _is_fixed(access):
                self.bind(load, point, s.Literal.of(load.buffer.entries[access.start.offset]))
            else:
                self.bind(load, point, target := s.Register(load.dtype, "m"))
                self.builder.add(s.Load(target, access))

    def access(self, load: Load, point: Point) -> s.Access | None:
        """What a load reads at a point, or None if that is sure to be outside its buffer."""
        if isinstance(self.row, TileShare) and (shift := self.halos.near.get(load)):
            array = self.shared.in_tile(load.buffer, self._owner(load.buffer, point, load.after))
            return s.Access(array, self.row.neighbour(shift), (ALWAYS,))
        axes = load.offset.axes if isinstance(load.buffer, Temporary) else load.axes
        return self._access(load, self._inside(axes, point), point, load.after)

    def _inside(self, axes: frozenset[Axis], point: Point) -> list[Affine]:
        """A thread past the end of its lanes or its row has coordinates that index nothing."""
        shares = (self.lanes, point.lane), (self.row, point.row)
        return [
            check for share, slot in shares if share.axes & axes for check in share.inside(slot)
        ]

    def store(
        self, stores: Sequence[Store], points: Sequence[Point], of: Published | None = None
    ) -> None:
        self.builder.body += self.stored(stores, points, of)

    def stored(
        self, stores: Sequence[Store], points: Sequence[Point], of: Published | None = None
    ) -> list[s.Store]:
        """Computes what the stores write, and gives their statements."""
        self.evaluate([value for store in stores for value in store.operands], points)
        statements = []
        for store in stores:
            home = self.halos.homes.get(store)
            for point in self.distinct(store.axes, points):
                if isinstance(store.buffer, LocalBuffer):
                    checks = self._inside(store.offset.axes, point)
                elif isinstance(store.buffer, SharedBuffer):
                    checks = self.row.writes(point.row, store.axes, home)
                    checks += (
                        self.resolve(check, point) for check in self.shared.may_be_read(store)
                    )
                else:
                    checks = [*self.lanes.writes(point.lane, store.axes)]
                    checks += self.row.writes(point.row, store.axes, home)
                if access := self._access(store, checks, point, of):
                    statements.append(s.Store(access, (self.operand(store.value, point),)))
        return statements


def _is_fixed(access: s.Access) -> bool:
    return access.start.is_constant and not any(access.guards)
