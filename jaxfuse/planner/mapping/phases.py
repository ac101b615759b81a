"""Cuts a mapping's steps into phases, and counts its work before anything is unrolled.

It walks each body backwards, and notes at which positions each array is asked for. One position
with generic axes stands for a whole domain, so the walk follows the jaxpr and not the shapes. An
array that would be computed more often than a thread has elements of it becomes a phase. All others
are inlined into the phases that use them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxfuse.ir.affine import ZERO, Affine, Axis, Position, Step, along, unflatten
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.plan import Monoid, Value, axes_of, innermost_step
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import Carried, LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.mapping.mapping import Mapping, Placement
from jaxfuse.planner.mapping.work import Tally, ThreadWork
from jaxfuse.planner.refusal import Bound
from jaxfuse.planner.rules import MOVES, RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES, windows
from jaxfuse.planner.rules.probe import Unknown, probe
from jaxfuse.planner.rules.reductions import Accumulate, Reduction
from jaxfuse.planner.rules.table import Asking, ask_all
from jaxfuse.planner.rules.values import Values


@dataclass(frozen=True)
class Phased:
    mapping: Mapping  # with its phases
    work: ThreadWork
    obstacle: Bound | None  # that cut the walk short, and rules the mapping out


def cut_into_phases(loop: LoopNode, facts: Facts, mapping: Mapping) -> Phased:
    walk = _Walk(loop, facts, mapping)
    walk.loop(loop)
    for var in filter(walk.asked.__contains__, loop.inputs):
        held = walk.tally.elements(walk.placed(var, Storage.GLOBAL))
        walk.tally.operand(var, held, walk.asked[var], walk.initial)
    return Phased(replace(mapping, phases=walk.phases), walk.tally.total(), walk.obstacle)


class _Walk:
    def __init__(self, loop: LoopNode, facts: Facts, mapping: Mapping) -> None:
        self.outermost, self.facts, self.mapping = loop, facts, mapping
        self.values, self.tally = Values(), Tally(loop, mapping)
        # The axes of the steps around each array of a body.
        self.around = {
            var: mapping.step_of(each).axes for each in loop.nest() for var in each.defined
        }
        self.asked: dict[Var, dict[Position, Value]] = {}
        self.initial: set[Position] = set()  # where the loop's operands are read just once
        self.phases: dict[Var, Placement] = {}
        self.obstacle: Bound | None = None
        self.visits = 0

    def ask(self, var: Var, position: Position) -> Value:
        if (known := constant_in(var)) is not None:
            return self.values.const(known, var.dtype)
        if var in self.mapping.steps:
            return self.values.index(along(self.mapping.steps[var]), I32)
        asked = self.asked.setdefault(var, {})
        if position not in asked:
            asked[position] = Unknown(
                var.dtype, axes_of(position) | self.around.get(var, frozenset())
            )
        return asked[position]

    def generic(self, extents: Sequence[int], around: frozenset[Axis]) -> Position:
        """Any point of a domain: along an inner loop, or along axes that will be unrolled."""
        if self.mapping.is_unrolled(extents):
            return tuple(along(Axis(n)) for n in extents)
        return unflatten(along(Step(math.prod(extents), innermost_step(around))), extents)

    def sweep(self, placement: Placement, around: frozenset[Axis]) -> Position:
        """Any element that a thread has of an array."""
        return placement.at(self.generic(placement.extents, around | placement.axes))

    # ---- Loops ----

    def loop(self, loop: LoopNode) -> None:
        step = self.mapping.step_of(loop).axes
        for carry in loop.carries:
            self.carry(loop, carry, step)
        for y in loop.ys:
            self.stacked(y, step)
        if predicate := loop.control.predicate:
            lanes = self.mapping.of_predicate(loop)
            self.ask(predicate, lanes.at(along(Axis(n)) for n in lanes.extents))
        if loop.control.enabled:
            self.ask(loop.control.enabled, ())
        for node in reversed(loop.body):
            if self.obstacle:
                return
            if isinstance(node, LoopNode):
                self.loop(node)
            else:
                for var in node.outputs:
                    self.array(node, var)
        for carry in loop.carries:
            for var in (carry.current, carry.final):
                self.read(var, self.mapping.state[carry.current])

    def carry(self, loop: LoopNode, carry: Carried, step: frozenset[Axis]) -> None:
        placement = self.mapping.state[carry.current]
        if placement.lender is None:
            self.begin(carry, placement, is_result=loop is self.outermost and carry.is_used)
        for position in self.written(placement, step):
            self.ask(carry.next, position)
            if (predicate := loop.control.predicate) and self.mapping.of_predicate(loop).held > 1:
                self.ask(predicate, position[: len(predicate.shape)])
                self.ask(carry.current, position)
            self.tally.accesses(placement, position, step)
            if any(isinstance(axis, Step) for axis in axes_of(position) - step):
                self.tally.buffers(carry.current, position, step)

    def begin(self, carry: Carried, placement: Placement, is_result: bool) -> None:
        outside = self.around.get(carry.final, frozenset())
        first = self.sweep(placement, outside)
        self.initial.add(first)
        self.ask(carry.init, first)
        self.tally.holds(placement, carry.current, across=self.around[carry.current])
        self.tally.accesses(placement, first, outside)
        if is_result and placement.storage is not Storage.GLOBAL:
            self.tally.accesses(replace(placement, storage=Storage.GLOBAL), first, frozenset())

    def written(self, placement: Placement, step: frozenset[Axis]) -> Iterable[Position]:
        """Any element of each part of a carry that a step writes."""
        if placement.updates is None:
            yield self.sweep(placement, step)
        own = placement.at([ZERO] * len(placement.shape))
        for update in placement.updates or ():
            for window, _ in probe(windows(self.values, update, own), self.ask):
                offsets = self.generic(placement.own(window.sizes), step)
                corner = placement.own(window.corner)
                yield placement.at(start + k for start, k in zip(corner, offsets, strict=True))

    def stacked(self, y: Stacked, step: frozenset[Axis]) -> None:
        if placement := self.mapping.state.get(y.whole):  # of the outermost loop
            position = self.sweep(placement, step)
            self.tally.accesses(placement, position, step)
            self.ask(y.element, position[1:])
        elif self.is_streamed(y.whole):
            for position in list(self.asked.get(y.whole, ())):
                self.ask(y.element, position[1:])
        elif y.whole in self.asked:
            placement = self.phases[y.whole] = self.placed(y.whole, Storage.LOCAL, whole=[0])
            one_step = placement.of_one_step()
            self.ask(y.element, position := self.sweep(one_step, step))
            self.tally.accesses(one_step, position, step)
            self.tally.holds(placement, y.whole)
            self.read(y.whole, placement)

    def is_streamed(self, var: Var) -> bool:
        return any(found.time_of for found in self.facts.dimensions.get(var, {}).values())

    # ---- The arrays of a body ----

    def array(self, node: Node, var: Var) -> None:
        positions = list(self.asked.get(var, ()))
        if not positions:
            return
        around, placement = self.around[var], self.placed(var, Storage.REGISTERS)
        # A view of one array is never worth a place: reading its source costs no more.
        is_view = (family_of(node) in MOVES and len(node.inputs) == 1) or node.kind == "step"
        demand = sum(self.tally.points(axes_of(position) - around) for position in positions)
        if demand > placement.held and not is_view and not self.is_streamed(var):
            if not self.mapping.is_unrolled([placement.held]):
                placement = replace(placement, storage=Storage.LOCAL)
            self.phases[var], positions = placement, [self.sweep(placement, around)]
            self.tally.holds(placement, var)
            self.tally.accesses(placement, positions[0], around)
            self.read(var, placement)
        # A visit to a scatter looks at all the places that it writes.
        weight = max(RULES[node.kind].cost(node), 1) if node.kind in UPDATES else 1
        for position in positions:
            self.visits += weight
            if self.visits > limits.LOOP_VISITS or any(
                c.weight > limits.INDEX_WEIGHT for c in position
            ):
                self.obstacle = Bound.CODE_SIZE
                return
            self.tally.computes(probe(self.rule(node, var, position), self.ask))

    def placed(self, var: Var, storage: Storage, whole: Sequence[int] = ()) -> Placement:
        """A thread needs one index of each dimension that is always asked for at its own lane."""
        own = {along(axis) for axis in (*self.mapping.lanes, *self.mapping.row)}
        coordinates: list[Affine | None] = []
        for d, asked in enumerate(map(set, zip(*self.asked[var], strict=True))):
            is_own = len(asked) == 1 and asked <= own and d not in whole
            coordinates.append(ZERO if var.shape[d] == 1 else asked.pop() if is_own else None)
        return Placement(storage, var.shape, tuple(coordinates))

    def read(self, var: Var, placement: Placement) -> None:
        for position in self.asked.get(var, ()):
            if placement.within(position) is None:
                self.obstacle = Bound.CROSSES_LANES
            self.tally.reads(placement, position, self.around.get(var, frozenset()))

    def rule(self, node: Node, var: Var, position: Position) -> Asking[Value]:
        if family_of(node) is not Family.REDUCTION:
            return RULES[node.kind].element(self.values, node, var, position)
        reduction, team = Reduction(node), self.mapping.team
        around, shared = self.around[var] | axes_of(position), team.reductions.get(var)
        if shared is not None and team.axis in around:  # as in `h @ w`, whose result is spread too
            self.obstacle = Bound.CROSSES_LANES

        def sweep(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            terms = self.mapping.of_terms(reduction)
            term = terms.at(self.generic(terms.extents, around))
            if shared is not None:
                self.tally.exchanges(around)
            elements = yield from ask_all(reduction.elements(position, term))
            total = Unknown(monoid.identity.dtype, around | axes_of(term))
            self.tally.computes(accumulate(total, elements, term))
            return Unknown(total.dtype, around)

        return reduction.result(self.values, sweep)
