"""Builds a mapped loop into a plan, with each array where its mapping has put it."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from jaxfuse.ir.affine import ZERO, Position, Step, all_positions, along
from jaxfuse.ir.dtypes import BOOL, I32
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.values import (
    NO_DATA,
    AfterLoop,
    Carry,
    Final,
    Load,
    Loop,
    StepStart,
    Store,
    Value,
    axes_of,
    postorder,
)
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.phases import Axes, Phases
from jaxfuse.planner.assemble.places import InMemory, InRegisters, fills
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.mapping import MappedLoop, Placement, time_of
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.evaluator import Evaluator, foreign
from jaxfuse.planner.rules.indexing import windows
from jaxfuse.planner.rules.values import is_false

Elements = dict[Position, Value]
Places = dict[Carried, InRegisters | InMemory]


class LoopBuilder:
    def __init__(self, loop: MappedLoop, evaluator: Evaluator) -> None:
        self.outermost, self.mapping = loop, loop.mapping
        self.evaluator, self.values = evaluator, evaluator.values
        self.phases = Phases(self.mapping, evaluator)
        self._ys: dict[Var, Elements] = {}
        self._commits: set[Loop] = set()
        self._memory: dict[Var, InMemory] = {}  # of the carries that have some
        self._returned: dict[Var, AfterLoop] = {}  # when each borrower's final value is there
        self._overruns = self.mapping.may_overrun(loop)
        self._threads = frozenset(self.mapping.lanes if self.mapping.decides_apart(loop) else ())
        self._trapped: Value = self.values.const(False, BOOL)  # at the point that is being built
        self._build(loop, self._threads)

    @property
    def loops(self) -> tuple[Loop, ...]:
        """Those that overwrite a carry come last, when the step has read all that it needs."""
        return tuple(sorted(self.phases.loops, key=self._commits.__contains__))

    @property
    def stores(self) -> list[Store]:
        """All but those of `results`."""
        return self.phases.stores

    def results(self) -> Iterator[tuple[Var, Elements]]:
        """Each result that is not in its buffer yet, with the elements that one thread has."""
        for carry in self.outermost.carries:
            placement = self.mapping.state[carry.current]
            if carry.is_used and placement.storage is not Storage.GLOBAL:
                positions, _ = self.phases.over(placement, frozenset())
                yield carry.final, {at: self.evaluator.value(carry.final, at) for at in positions}
        yield from self._ys.items()
        if self.outermost.trapped:
            yield self.outermost.trapped, {tuple(map(along, self.mapping.lanes)): self._trapped}

    def _build(self, loop: LoopNode, outside: Axes) -> None:
        evaluator, step = self.evaluator, self.mapping.step_of(loop)
        # Inside a map these hold its steps, which are lanes. A plan has no lane of extent 1.
        around = outside | {axis for axis in step.axes if isinstance(axis, Step) or axis.extent > 1}
        count = self.values.index(along(step), I32)
        evaluator.held[loop.control.count] = lambda _: count
        places: Places = {carry: self._place(carry, around) for carry in loop.carries}
        trapped_before, flag = self._trapped, None
        if isinstance(step, Step) and loop.has_traps:
            self._trapped = flag = Carry(BOOL, around)
        for node in loop.body:
            if isinstance(node, LoopNode):
                self._build(node, around)
                continue
            if node.kind == kinds.TRAP:
                is_taken = evaluator.value(node.inputs[1], ())
                self._trapped = self.values.apply("or", self._trapped, is_taken)
            if family_of(node) is Family.REDUCTION:
                evaluator.rules[node] = partial(self.phases.reduce, around)
            for var in filter(self.mapping.phases.__contains__, node.outputs):
                self.phases.compute(node, var, around)
        stacked = {y.whole: memory for y in loop.ys if (memory := self._stack(loop, y, around))}
        if isinstance(step, Step):
            built = self._note_traps(self._close(loop, step, places, outside), flag, trapped_before)
            self.phases.loops.append(built)
            results = stacked | {carry.final: place for carry, place in places.items()}
            evaluator.held |= {var: x.after_loop(built, outside) for var, x in results.items()}
            for carry, place in places.items():
                if loop is self.outermost and isinstance(place, InRegisters):
                    # The mapping has set no shared memory aside for what joins the loop's kernel.
                    evaluator.held[carry.final] = replace(place, team=None).after_loop(
                        built, outside
                    )
                elif isinstance(place, InMemory) and place.placement.lender:
                    self._returned[carry.final] = place.after(built, outside)
                    evaluator.held[carry.final] = place.reader(self._returned[carry.final])

    def _note_traps(self, loop: Loop, flag: Carry | None, before: Value) -> Loop:
        """After a trap no value counts, so no while loop goes on: it might never end."""
        if loop.condition and not is_false(so_far := flag or before):
            goes_on = self.values.all([loop.condition, self.values.apply("not", so_far)])
            loop = replace(loop, condition=goes_on)
        if flag:
            carries, nexts = (*loop.carries, flag), (*loop.nexts, self._trapped)
            loop = replace(loop, carries=carries, inits=(*loop.inits, before), nexts=nexts)
            self._trapped = Final(BOOL, flag.axes - {loop.step}, loop, flag)
        return loop

    def _place(self, carry: Carried, around: Axes) -> InRegisters | InMemory:
        """Make a place for a carry, from which the step reads it."""
        placement, current = self.mapping.state[carry.current], carry.current
        if placement.storage is Storage.REGISTERS:
            positions, _ = self.phases.over(placement, around)
            scalars = {at: Carry(current.dtype, axes_of(at) | around) for at in positions}
            registers = InRegisters(self.values, placement, scalars, self.mapping.team)
            self.evaluator.held[current] = registers
            return registers
        if placement.lender:
            memory = replace(self._memory[placement.lender], placement=placement)
        elif placement.storage is Storage.GLOBAL:
            memory = InMemory(self.values, placement, carry.final.buffer)
        else:
            memory = InMemory.local(self.values, placement, current.dtype, around)
        self._memory[current] = memory
        self.evaluator.held[current] = memory.reader(StepStart(NO_DATA, memory.owners | around))
        return memory

    def _stack(self, loop: LoopNode, y: Stacked, around: Axes) -> InMemory | None:
        """Compute a step's part of one of the `ys`. Gives its place, if an inner scan keeps it."""
        evaluator, time = self.evaluator, time_of(loop, self.mapping.step_of(loop))
        if loop is self.outermost:
            positions, _ = self.phases.over(self.mapping.state[y.whole], around)
            self._ys[y.whole] = {at: evaluator.value(y.element, at[1:]) for at in positions}
            evaluator.held[y.whole] = foreign
            return None
        if y.whole not in self.mapping.phases:  # it is streamed to the outer `ys`
            element = partial(evaluator.value, y.element)
            evaluator.held[y.whole] = lambda at: element(at[1:]) if at[0] == time else foreign(at)
            return None
        placement = self.mapping.phases[y.whole]
        memory = InMemory.local(self.values, placement, y.whole.dtype, around)
        positions, _ = self.phases.over(placement.of_one_step(), around)
        elements = {(time, *at): evaluator.value(y.element, at) for at in positions}
        self.phases.stores += memory.stores(elements, around)
        return memory

    def _close(self, loop: LoopNode, step: Step, places: Places, outside: Axes) -> Loop:
        carries: list[Carry] = []
        inits, nexts, commits = list[Value](), list[Value](), {}
        for carry, place in places.items():
            if isinstance(place, InRegisters):
                carries += place.carries
                inits += (self.evaluator.value(carry.init, at) for at in place.elements)
                nexts += (self._next(loop, carry, at) for at in place.elements)
            else:
                commits[carry] = place, self._commit(loop, carry, place, outside | step.axes)
        condition = self._condition(loop)
        after = [self._returned[carry.init] for carry in commits if carry.init in self._returned]
        for carry, (memory, stores) in commits.items():
            if not memory.placement.lender and (
                condition or not fills(stores, step) or self._is_read(memory, nexts)
            ):
                after.append(self._initialize(carry, memory, outside))
        built = Loop(step, tuple(carries), tuple(inits), tuple(nexts), condition, tuple(after))
        return replace(built, may_overrun=self._overruns)

    # ---- While loops ----

    def _condition(self, loop: LoopNode) -> Value | None:
        """A thread goes on for as long as any of its lanes does."""
        value, control = self.evaluator.value, loop.control
        if control.predicate is None:
            return None
        placement = self.mapping.of_predicate(loop)
        lanes = all_positions(placement.extents)
        tests = (value(control.predicate, placement.at(lane)) for lane in lanes)
        enabled = [value(control.enabled, ())] if control.enabled else []
        return self.values.all([reduce(partial(self.values.apply, "or"), tests), *enabled])

    def _next(self, loop: LoopNode, carry: Carried, at: Position) -> Value:
        value, predicate = self.evaluator.value, loop.control.predicate
        if predicate is None or self.mapping.of_predicate(loop).held == 1:
            return value(carry.next, at)
        # One thread holds several lanes, which stop at different times.
        goes_on = value(predicate, at[: len(predicate.shape)])
        return self.values.select(goes_on, value(carry.next, at), value(carry.current, at))

    # ---- Carries in memory ----

    def _initialize(self, carry: Carried, memory: InMemory, outside: Axes) -> AfterLoop:
        """In a phase, whose stores come before the loop's. It has one point if it is unrolled."""
        placement = memory.placement
        is_short = placement.storage is Storage.LOCAL and placement.held <= limits.UNROLLED_STORES
        is_unrolled = is_short and self.mapping.is_unrolled(placement.extents)
        points, loop = self.phases.rolled(() if is_unrolled else placement.extents, outside)
        assert loop is not None
        positions = map(placement.at, all_positions(placement.extents) if is_unrolled else points)
        elements = {at: self.evaluator.value(carry.init, at) for at in positions}
        self.phases.stores += memory.stores(elements, outside | loop.step.axes)
        return memory.after(loop, outside)

    def _is_read(self, memory: InMemory, nexts: Sequence[Value]) -> bool:
        """Whether any value that has been built loads from it."""
        roots = [*nexts, self._trapped]
        roots += (value for store in self.stores for value in store.operands)
        roots += (value for elements in self._ys.values() for value in elements.values())
        roots += (value for loop in self.phases.loops for value in (*loop.inits, *loop.body))
        return any(isinstance(v, Load) and v.buffer is memory.buffer for v in postorder(roots))

    def _commit(
        self, loop: LoopNode, carry: Carried, memory: InMemory, around: Axes
    ) -> list[Store]:
        """The stores that end a step. Where windows overlap, they write the same value."""
        placement, elements = memory.placement, Elements()
        for corner, extents in self._windows(placement):
            moved = partial(_moved, placement, corner)
            points, phase = self.phases.domain(extents, around)
            if phase is None:
                elements |= {at: self._next(loop, carry, at) for at in map(moved, points)}
                continue
            # The phase may read what it is to replace, so its result waits for a second one.
            whole = Placement(Storage.LOCAL, extents, (None,) * len(extents))
            waiting = InMemory.local(self.values, whole, carry.next.dtype, around | memory.owners)
            new = {point: self._next(loop, carry, moved(point)) for point in points}
            self.phases.stores += waiting.stores(new, around)
            (point,), commit = self.phases.rolled(extents, around)
            self._commits.update(filter(None, [commit]))
            elements[moved(point)] = waiting.after_loop(phase, around)(point)
        self.phases.stores += (stores := memory.stores(elements, around))
        return stores

    def _windows(self, placement: Placement) -> list[tuple[Position, tuple[int, ...]]]:
        """The corner and the extents of each box that a step writes of a thread's part."""
        origin = (ZERO,) * len(placement.extents)
        boxes = [(origin, placement.extents)] if placement.updates is None else []
        for update in placement.updates or ():
            found = self.evaluator.run(windows(self.values, update, placement.at(origin)))
            boxes += ((placement.own(w.corner), placement.own_extents(w.sizes)) for w, _ in found)
        return list(dict.fromkeys(boxes))


def _moved(placement: Placement, corner: Position, point: Position) -> Position:
    return placement.at(map(operator.add, corner, point))
