"""Lowers one plan: its sweeps over the row, its reductions and its stores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.arrays import declare_arrays
from jaxfuse.codegen.lowering.builder import Builder, holds, negated
from jaxfuse.codegen.lowering.lazy_operands import LazyOperands
from jaxfuse.codegen.lowering.loops import Loops
from jaxfuse.codegen.lowering.points import Point, shares_of
from jaxfuse.codegen.lowering.records import emit_staged
from jaxfuse.codegen.lowering.shared_memory import SharedMemory
from jaxfuse.codegen.lowering.thread import LOADS_AHEAD, Thread
from jaxfuse.codegen.lowering.tiles import TileShare
from jaxfuse.codegen.lowering.totals import Totals
from jaxfuse.codegen.signature import INDEX_TYPES
from jaxfuse.ir.affine import ZERO, Affine
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.sweeps import sweep_numbers
from jaxfuse.ir.values import AfterLoop, Buffer, Load, Partial, Reduce, Value, innermost_step
from jaxfuse.launch.schedule import Schedule, Spread

PartialTotals = dict[tuple[Partial, Point], s.Variable]


def lower(
    plan: Plan, schedule: Schedule, resized: Spread | None, in_place: Mapping[Buffer, Buffer]
) -> s.Body:
    """`resized` is the spread whose size is a parameter, if plans of other sizes share the code."""
    body = _Body(plan, schedule, resized)
    body.emit(in_place)
    return [*body.thread.shared.allocations, *body.builder.body]


class _Body:
    def __init__(self, plan: Plan, schedule: Schedule, resized: Spread | None) -> None:
        self.plan, self.schedule = plan, schedule
        self.builder = Builder(INDEX_TYPES[schedule.index_bits])
        self.lanes, self.row = shares_of(schedule, self.builder, resized)
        if plan.tiles:
            self.row = TileShare(self.row, plan, self.builder)
        shared = SharedMemory(plan, schedule, self.builder, self.lanes, self.row)
        self.thread = Thread(plan, shared, self._finish)
        self.thread.lazy = LazyOperands(plan) if schedule.branches else None
        self.loops = Loops(plan, self.thread, schedule)
        self.sweep_of = sweep_numbers(plan)
        self.partials = [store for store in plan.stores if isinstance(store, Partial)]
        self.splits_lanes = plan.splits_lanes
        self.totals = Totals(self.thread, schedule)

    def emit(self, in_place: Mapping[Buffer, Buffer]) -> None:
        declare_arrays(self.thread, self.schedule, in_place)
        if self.splits_lanes:
            self._enter_row(self.row.block)
        else:
            self._enter_lanes(self.lanes.block)
            self._leave_if_outside()
        totals: PartialTotals = {
            (partial, point): self.totals.declare(partial.monoid)
            for partial in self.partials
            for point in self.thread.distinct(partial.axes, self.thread.points())
        }
        with self._over_lanes():
            if self.plan.team:
                self._enter_team()
            elif not self.row.repeats:
                self._load_early(self.plan.loads)
                self._prefetch_later_rows()
            self.loops.emit_storing(None)
            self._emit_stores(totals)
        self._store_totals(totals)

    def _enter_team(self) -> None:
        plan, thread = self.plan, self.thread
        if self.schedule.cluster > 1:  # a block can be written to only once it has started
            self.builder.add(s.Barrier(Scope.CLUSTER))
        stashed = [plan.values[number] for number in self.schedule.stashed]
        for are_common in (True, False):
            weights = [x for x in stashed if x.axes.isdisjoint(plan.lanes) == are_common]
            thread.shared.set_aside(weights, are_common)
        for first in range(0, len(stashed), LOADS_AHEAD):
            thread.evaluate(some := stashed[first : first + LOADS_AHEAD], thread.points())
            thread.shared.stash((weight, thread.operand(weight, Point())) for weight in some)

    # ---- Walking the domain ----

    def _enter_lanes(self, chunk: Affine) -> None:
        self.lanes.enter(chunk)
        if not self.row.repeats:
            self._enter_row(self.row.block)

    def _enter_row(self, chunk: Affine) -> None:
        spread, shift = self.row.spread, ZERO
        if spread.realigned:
            _, shift = divmod(self.lanes.flat[0] * spread.extent, spread.width)
        self.row.enter(chunk, shift)

    def _leave_if_outside(self) -> None:
        """Threads past the end may leave only if no shuffle or barrier will miss them."""
        if self.plan.row and self.row.spread.threads > 1:
            return
        checks = self.lanes.inside(0) + ([] if self.plan.row else self.row.inside(0)[1:])
        if guards := self.builder.guards(checks):
            self.builder.add(s.If(negated(holds(guards)), [s.Jump.RETURN]))
            self.builder.assume(guards)

    @contextmanager
    def _over_lanes(self) -> Iterator[None]:
        if not self.splits_lanes:
            yield
            return
        with self.lanes.chunks(self.builder, self.schedule.pipelined) as chunk:
            self.lanes.enter(chunk)
            if self.schedule.pipelined:
                self.thread.load(self._streamed(self.plan.loads), self.thread.points())
            yield

    def _sweep(
        self, roots: Sequence[Value], points: Sequence[Point], visit: Callable[[], None]
    ) -> None:
        """A pass over the row. One that the thread holds whole is computed only once."""
        thread, builder, row = self.thread, self.builder, self.row
        thread.hoist(roots, row.axes, points)
        if not row.repeats:
            visit()
            return

        def load_and_visit() -> None:
            self._load_early(v for v in thread.pending(roots, points) if isinstance(v, Load))
            visit()

        with row.chunks(builder) as chunk:
            self._enter_row(chunk)
            whole = builder.guards(check for slot in row.slots for check in row.inside(slot))
            if not whole:
                load_and_visit()
                return
            # Only the threads at the two ends of a row pay for guards.
            with builder.branch(holds(whole)):
                builder.assume(whole)
                load_and_visit()
                builder.add(s.Jump.CONTINUE)
            _, before_end = row.inside(0)
            with builder.branch(holds(builder.guards([before_end]))):
                load_and_visit()

    def _streamed(self, loads: Iterable[Load]) -> list[Load]:
        """The loads that bring in a new element at every point."""
        shares = [share for share in (self.lanes, self.row) if share.axes]
        return [
            load
            for load in loads
            if all(share.axes & load.axes for share in shares)
            and not load.operands
            and innermost_step(load.axes) is None
        ]

    def _load_early(self, loads: Iterable[Load]) -> None:
        points = self.thread.points()
        self.thread.load(self._streamed(loads)[: max(1, 2 * LOADS_AHEAD // len(points))], points)

    def _prefetch_later_rows(self) -> None:
        """A block that fills the registers runs alone, so it asks for the row of a later one."""
        if not self.schedule.prefetch_blocks:
            return
        thread, builder, last = self.thread, self.builder, self.lanes.spread.chunks - 1
        later = self.lanes.block + self.schedule.prefetch_blocks
        with builder.branch(holds(builder.guards([last - later]))):
            self._enter_lanes(builder.symbol(s.IndexOf((), later), last))
            for load in self._streamed(self.plan.loads):
                for point in thread.distinct(load.axes, thread.points()):
                    if access := thread.access(load, point):
                        builder.add(s.Prefetch(access))
        self._enter_lanes(self.lanes.block)

    # ---- Stores ----

    def _emit_stores(self, totals: PartialTotals) -> None:
        """Stores come in the last sweep, so that an output can take over an input's buffer."""
        thread, points = self.thread, self.thread.points()
        if self.schedule.staged:
            emit_staged(thread, thread.stored(self.plan.stores, points))
            return
        plain = [x for x in thread.order.effects(None).stores if not isinstance(x, Partial)]
        if self.plan.team:  # here a result with no row may take a buffer too
            thread.evaluate([value for store in plain for value in store.operands], points)
        along_row = [x for x in plain if x.axes & self.row.axes or not self.row.axes]
        thread.store([store for store in plain if store not in along_row], points)
        if not along_row and not self.partials:
            return

        def visit() -> None:
            for batch in thread.batches(points):
                thread.evaluate([partial.value for partial in self.partials], batch)
                thread.store(along_row, batch)
            share = self.lanes if self.splits_lanes else self.row
            for (partial, point), total in totals.items():
                self.totals.accumulate(total, partial.monoid, partial.value, point, share)

        stored = [value for store in (*along_row, *self.partials) for value in store.operands]
        self._sweep(stored, points, visit)

    def _store_totals(self, totals: PartialTotals) -> None:
        split, kept = (self.lanes, self.row) if self.splits_lanes else (self.row, self.lanes)
        stores = []
        for (partial, point), own in totals.items():
            total = self.totals.across(own, partial.monoid, split)
            slot = point.row if self.splits_lanes else point.lane
            if (guards := self.builder.guards([-split.thread, *kept.inside(slot)])) is not None:
                start = split.block * (partial.buffer.size // self.plan.partials)
                offset = start + self.thread.resolve(partial.offset, point)
                access = s.Access(self.thread.array(partial.buffer, point), offset, (guards,))
                stores.append(s.Store(access, (total,)))
        self.builder.body += stores

    # ---- Reductions ----

    def _finish(self, value: Value, points: Sequence[Point]) -> None:
        if isinstance(value, AfterLoop):
            self.loops.emit(value.loop)
            return
        assert isinstance(value, Reduce)
        thread = self.thread
        if self.plan.loops or self.plan.team:  # within a step, or after the last one
            reductions = [value]
            rows = list({p._replace(row=j): None for p in points for j in self.row.slots})
        else:
            reductions = [r for r, sweep in self.sweep_of.items() if sweep == self.sweep_of[value]]
            rows = thread.points()
        totals = {
            (reduction, point): self.totals.declare(reduction.monoid)
            for reduction in reductions
            for point in thread.missing(reduction, rows)
        }
        operands = [reduction.operand for reduction in reductions]

        def visit() -> None:
            for batch in thread.batches(rows):
                thread.evaluate(operands, batch)
            for (reduction, point), total in totals.items():
                self.totals.accumulate(total, reduction.monoid, reduction.operand, point, self.row)

        self._sweep(operands, rows, visit)
        for (reduction, point), total in totals.items():
            if self.plan.team:
                thread.bind(reduction, point, self.totals.in_team(total, reduction))
            else:
                thread.bind(reduction, point, self.totals.across(total, reduction.monoid, self.row))
