"""Writes the statements of one plan: its sweeps over the row, its reductions and its stores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from jaxfuse.codegen.accesses import Element
from jaxfuse.codegen.branches import arms_of
from jaxfuse.codegen.literals import literal
from jaxfuse.codegen.loops import Loops
from jaxfuse.codegen.points import Point, Share, shares_of
from jaxfuse.codegen.records import write_staged
from jaxfuse.codegen.signature import pointers_of
from jaxfuse.codegen.thread import LOADS_AHEAD, Thread
from jaxfuse.codegen.writer import Guards, Writer
from jaxfuse.ir.affine import ZERO, Affine
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.plan import Final, Load, Monoid, Partial, Plan, Reduce, Value, innermost_step
from jaxfuse.launch.schedule import Schedule, Spread
from jaxfuse.launch.sweeps import phases

Totals = dict[tuple[Partial, Point], str]


def write_body(plan: Plan, schedule: Schedule, resized: Spread | None = None) -> str:
    """`resized` is the spread whose size is a parameter, if plans of other sizes share the code."""
    body = _Body(plan, schedule, resized)
    body.write()
    return "\n".join(body.writer.lines)


class _Body:
    def __init__(self, plan: Plan, schedule: Schedule, resized: Spread | None) -> None:
        self.plan, self.schedule = plan, schedule
        self.writer = Writer(schedule.index_bits)
        self.lanes, self.row = shares_of(schedule, self.writer, resized)
        self.thread = Thread(self.writer, pointers_of(plan), self.lanes, self.row, self._finish)
        self.thread.arms = arms_of(plan) if schedule.branches else {}
        self.loops = Loops(plan, self.thread, schedule)
        self.phases = phases(plan)
        self.folds = [store for store in plan.stores if isinstance(store, Partial)]
        self.splits_lanes = plan.splits_lanes
        self.sites = 0  # how many exchanges across a cluster have been written

    def write(self) -> None:
        if self.splits_lanes:
            self._enter_row(self.row.block)
        else:
            self._enter_lanes(self.lanes.block)
            self._leave_if_outside()
        totals: Totals = {
            (fold, point): self._accumulator(fold.monoid)
            for fold in self.folds
            for point in self.thread.distinct(fold.axes, self.thread.points())
        }
        with self._over_lanes():
            if not self.row.repeats:
                self._load_early(self.plan.loads)
                self._warm_later_rows()
            self.loops.write_children(None)
            self._write_stores(totals)
        self._store_totals(totals)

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
        if guards := self.writer.guards(checks):
            self.writer.line(f"if (!{self.writer.condition(guards)}) return;")
            self.writer.assume(guards)

    @contextmanager
    def _over_lanes(self) -> Iterator[None]:
        if not self.splits_lanes:
            yield
            return
        lanes, first = self.lanes, self.writer.index(self.lanes.block)
        ahead = self._streamed(self.plan.loads) if self.schedule.pipelined else []
        advance = self.thread.load_ahead(
            ahead, self.thread.points(), lanes.enter, lanes.spread.chunks, first
        )
        with lanes.chunks(self.writer) as chunk:
            lanes.enter(chunk)
            advance(f"{self.writer.index(chunk)} + {lanes.blocks}")
            yield

    def _sweep(
        self, roots: Sequence[Value], points: Sequence[Point], visit: Callable[[], None]
    ) -> None:
        """A pass over the row. One that the thread holds whole is computed only once."""
        thread, writer, row = self.thread, self.writer, self.row
        thread.hoist(roots, row.axes, points)
        if not row.repeats:
            visit()
            return

        def load_and_visit() -> None:
            self._load_early(v for v in thread.pending(roots, points) if isinstance(v, Load))
            visit()

        with row.chunks(writer) as chunk:
            self._enter_row(chunk)
            whole = writer.guards(check for slot in row.slots for check in row.inside(slot))
            if not whole:
                load_and_visit()
                return
            # Only the threads at the two ends of a row pay for guards.
            with writer.block(f"if ({writer.condition(whole)})"):
                writer.assume(whole)
                load_and_visit()
                writer.line("continue;")
            _, before_end = row.inside(0)
            with writer.block(f"if ({writer.condition(writer.guards([before_end]))})"):
                load_and_visit()

    def _streamed(self, loads: Iterable[Load]) -> list[Load]:
        """The loads that bring in a new element at every point."""
        shares = [share for share in (self.lanes, self.row) if share.axes]
        return [
            load
            for load in loads
            if all(share.axes & load.axes for share in shares)
            and not load.operands
            and self.thread.can_write(load)
            and innermost_step(load.axes) is None
        ]

    def _load_early(self, loads: Iterable[Load]) -> None:
        points = self.thread.points()
        self.thread.load(self._streamed(loads)[: max(1, 2 * LOADS_AHEAD // len(points))], points)

    def _warm_later_rows(self) -> None:
        """A block whose row fills the registers overlaps with no other, so it helps a later one."""
        if self.schedule.prefetch_blocks:
            later = f"{self.writer.index(self.lanes.block)} + {self.schedule.prefetch_blocks}"
            loads, chunks = self._streamed(self.plan.loads), self.lanes.spread.chunks
            self.thread.warm_cache(loads, self.thread.points(), self._enter_lanes, chunks, later)
            self._enter_lanes(self.lanes.block)

    # ---- Stores ----

    def _write_stores(self, totals: Totals) -> None:
        """Stores come in the last sweep, so that an output can take over an input's buffer."""
        thread, points = self.thread, self.thread.points()
        if self.schedule.staged:
            write_staged(thread, thread.stored(self.plan.stores, points))
            return
        outside_loops = [s for s in self.plan.stores if innermost_step(s.axes) is None]
        plain = [store for store in outside_loops if not isinstance(store, Partial)]
        along_row = [s for s in plain if s.axes & self.row.axes or not self.row.axes]
        thread.store([store for store in plain if store not in along_row], points)
        if not along_row and not self.folds:
            return

        def visit() -> None:
            for batch in thread.batches(points):
                thread.evaluate([fold.value for fold in self.folds], batch)
                thread.store(along_row, batch)
            share = self.lanes if self.splits_lanes else self.row
            for (fold, point), total in totals.items():
                self._accumulate(total, fold.monoid, fold.value, point, share)

        stored = [value for store in (*along_row, *self.folds) for value in store.operands]
        self._sweep(stored, points, visit)

    def _store_totals(self, totals: Totals) -> None:
        folded, kept = (self.lanes, self.row) if self.splits_lanes else (self.row, self.lanes)
        values: dict[Element, str] = {}
        for (fold, point), total in totals.items():
            total = self._across(total, fold.monoid, folded)
            slot = point.row if self.splits_lanes else point.lane
            if (guards := self.writer.guards([-folded.thread, *kept.inside(slot)])) is not None:
                part = folded.block * (fold.buffer.size // self.plan.partials)
                offset = part + self.thread.resolve(fold.offset, point)
                values[Element(fold.buffer, offset, guards)] = total
        self.thread.write(values)

    # ---- Reductions ----

    def _finish(self, value: Value, points: Sequence[Point]) -> None:
        if isinstance(value, Final):
            self.loops.write(value.loop)
            return
        assert isinstance(value, Reduce)
        thread = self.thread
        if self.plan.loops:  # within a step, or after the last one
            reductions = [value]
            rows = list({p._replace(row=j): None for p in points for j in self.row.slots})
        else:
            reductions = [r for r, phase in self.phases.items() if phase == self.phases[value]]
            rows = thread.points()
        totals = {
            (reduction, point): self._accumulator(reduction.monoid)
            for reduction in reductions
            for point in thread.missing(reduction, rows)
        }
        operands = [reduction.operand for reduction in reductions]

        def visit() -> None:
            for batch in thread.batches(rows):
                thread.evaluate(operands, batch)
            for (reduction, point), total in totals.items():
                self._accumulate(total, reduction.monoid, reduction.operand, point, self.row)

        self._sweep(operands, rows, visit)
        for (reduction, point), total in totals.items():
            thread.bind(reduction, point, self._across(total, reduction.monoid, self.row))

    def _accumulator(self, monoid: Monoid) -> str:
        identity = monoid.identity
        return self.writer.variable(C_TYPES[identity.dtype], literal(identity.scalar), "total")

    def _accumulate(
        self, total: str, monoid: Monoid, term: Value, point: Point, share: Share
    ) -> None:
        """Add a term at each of the thread's points in `share`, but for those past the end."""
        by_guards: dict[Guards, list[str]] = {}
        for slot in share.slots:
            at = point._replace(lane=slot) if share is self.lanes else point._replace(row=slot)
            guards = self.writer.guards(share.inside(slot))
            by_guards.setdefault(guards, []).append(self.thread.name(term, at))
        by_guards.pop(None, None)
        for guards, terms in by_guards.items():
            added = f"{total} = {_combined(monoid, total, self._in_pairs(monoid, terms))};"
            self.writer.line_if(self.writer.condition(guards), added)

    def _in_pairs(self, monoid: Monoid, terms: list[str]) -> str:
        """Combine terms as a tree, whose branches overlap and which rounds less than a chain."""
        c_type = C_TYPES[monoid.identity.dtype]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            combined = [self.writer.let(c_type, _combined(monoid, *pair)) for pair in pairs]
            terms = combined + terms[2 * len(combined) :]
        return terms[0]

    def _across(self, total: str, monoid: Monoid, share: Share) -> str:
        """Combine the totals of all the threads that have a share of the same thing."""
        schedule, c_type = self.schedule, C_TYPES[monoid.identity.dtype]
        combine = f"[]({c_type} a, {c_type} b) {{ return {_combined(monoid, 'a', 'b')}; }}"
        if share is self.row and schedule.cluster > 1:
            if self.sites == 0:
                self.writer.line("jf::cluster_sync();")
            self.sites += 1
            function = f"jf::across_cluster<{schedule.cluster}, {schedule.threads}, {self.sites}>"
        elif share.spread.threads > 1:
            adjacent = (share is self.lanes) == schedule.lanes_adjacent
            stride = 1 if adjacent else schedule.threads // share.spread.threads
            function = f"jf::across_threads<{share.spread.threads}, {stride}, {schedule.threads}>"
        else:
            return total
        return self.writer.variable(f"const {c_type}", f"{function}({total}, {combine})", "v")


def _combined(monoid: Monoid, a: str, b: str) -> str:
    return monoid.op.cuda.format(a, b, T=C_TYPES[monoid.identity.dtype])
