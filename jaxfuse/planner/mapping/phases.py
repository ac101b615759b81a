"""Cuts a mapping's steps into phases, and counts its work before anything is unrolled.

It walks each body backwards, and notes at which positions each array is asked for. One position
with generic axes stands for a whole domain, so the walk follows the jaxpr and not the shapes. An
array that would be computed more often than a thread has elements of it becomes a phase. All others
are inlined into the phases that use them.

In a team, a phase is *published* if its threads would otherwise each compute more than their part.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter

import numpy as np

from jaxfuse.ir.affine import ZERO, Axis, Position, Step, along, unflatten
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.gpu import WIDEST_ACCESS, Gpu
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import Monoid, Value, axes_of, computed_in, innermost_step
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import Carried, LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.mapping.exchanges import Exchanges
from jaxfuse.planner.mapping.mapping import Coordinate, Mapping, Placement
from jaxfuse.planner.mapping.teams import Side, partial_sums
from jaxfuse.planner.mapping.work import Path, Tally, ThreadWork, is_literal
from jaxfuse.planner.read.folding import value_of
from jaxfuse.planner.refusal import Bound
from jaxfuse.planner.rules import MOVES, RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES, windows
from jaxfuse.planner.rules.probe import Unknown, probe
from jaxfuse.planner.rules.reductions import Accumulate, Reduction, depends_on_order, terms_of
from jaxfuse.planner.rules.running import Running
from jaxfuse.planner.rules.table import Asking, ask_all
from jaxfuse.planner.rules.values import Values

_COMBINING = 4  # instructions for each round in which threads combine their totals
_REPEATED = 1.5  # times its part of an array, from which a thread had better read the others
_CORNER = 8  # the most coordinates that the index of a slice is taken to have
_PUBLISHABLE = (Storage.REGISTERS, Storage.SHARED)


@dataclass(frozen=True)
class Phased:
    mapping: Mapping  # with its phases
    work: ThreadWork
    obstacle: Bound | None  # that cut the walk short, and rules the mapping out


def cut_into_phases(loop: LoopNode, facts: Facts, mapping: Mapping, gpu: Gpu) -> Phased:
    walk = _Walk(loop, facts, mapping, gpu)
    walk.loop(loop)
    for var in filter(walk.asked.__contains__, loop.inputs):
        held = walk.placed(var, Storage.GLOBAL).held
        walk.tally.operand(var, held, walk.asked[var], walk.initial)
    phased = replace(walk.mapping, phases=walk.phases, published=frozenset(walk.published))
    return Phased(phased, walk.tally.total(), walk.obstacle)


class _Walk:
    def __init__(self, loop: LoopNode, facts: Facts, mapping: Mapping, gpu: Gpu) -> None:
        self.wanted_along: dict[Var, frozenset[Axis]] = {}
        self.outermost, self.facts = loop, facts
        self.mapping = replace(mapping, wanted_along=self.wanted_along)
        # The axes of the steps around each array of a body.
        self.around = {
            var: mapping.step_of(each).axes for each in loop.nest() for var in each.defined
        }
        self.values, self.tally = Values(), Tally(loop, mapping)
        self.exchanges = Exchanges(self.tally, mapping.team, gpu)
        self.asked: dict[Var, dict[Position, Value]] = {}
        self.initial: set[Position] = set()  # where the loop's operands are read just once
        self.phases: dict[Var, Placement] = {}
        self.published: set[Var] = set()
        self.unrolled: dict[int, list[Axis]] = {}  # generic axes, by their extents
        self.after: dict[Var, Path] = {}  # the longest from each array to the end of its step
        self.path = Path()  # from the array that is being visited
        self.obstacle: Bound | None = None
        self.visits = 0
        # Global memory has room for anything like the state.
        carried = (mapping.state[carry.current] for carry in loop.all_carries())
        state = max((math.prod(x.own(x.shape)) for x in carried), default=0)
        self.largest_shared = max(
            limits.SHARED_PHASE, WIDEST_ACCESS * state * mapping.team.form.is_grid
        )

    def ask(self, var: Var, position: Position) -> Value:
        if (known := constant_in(var)) is not None:
            return self.values.const(known, var.dtype)
        if var in self.mapping.steps:
            return self.values.index(along(self.mapping.steps[var]), I32)
        if (known := self.index_in(var, position)) is not None:
            return self.values.const(known, var.dtype)
        self.lengthen(var, self.path)
        asked = self.asked.setdefault(var, {})
        if position not in asked:
            asked[position] = Unknown(
                var.dtype, axes_of(position) | self.around.get(var, frozenset())
            )
        return asked[position]

    def index_in(self, var: Var, position: Position) -> np.generic | None:
        """An element of a constant index, such as the `[1, 1]` in `u.at[1:-1, 1:-1]`."""
        is_corner = var.dtype.kind == "i" and var.size <= _CORNER and var not in self.around
        is_fixed = all(coordinate.is_constant for coordinate in position)
        return value_of(var, position) if is_corner and is_fixed and is_literal(var) else None

    def lengthen(self, var: Var, path: Path) -> None:
        self.after[var] = max(self.after.get(var, path), path, key=attrgetter("length"))

    def generic(self, extents: Sequence[int], around: frozenset[Axis]) -> Position:
        """Any point of a domain: along an inner loop, or along axes that will be unrolled.

        Unrolled sweeps share their axes, since what two of them ask for alike is computed once.
        """
        if not self.mapping.is_unrolled(extents):
            return unflatten(along(Step(math.prod(extents), innermost_step(around))), extents)
        axes: list[Axis] = []
        for extent in extents:
            known = self.unrolled.setdefault(extent, [])
            if not (free := [axis for axis in known if axis not in (*around, *axes)]):
                known += (free := [Axis(extent)])
            axes.append(free[0])
        return tuple(map(along, axes))

    def sweep(self, placement: Placement, around: frozenset[Axis]) -> Position:
        """Any element that a thread has of an array."""
        return placement.at(self.generic(placement.extents, around | placement.axes))

    # ---- Loops ----

    def loop(self, loop: LoopNode) -> None:
        step, self.path = self.mapping.step_of(loop).axes, Path()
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
        paths = (self.after[var] for var in loop.defined if var in self.after)
        self.tally.waits(max(paths, key=lambda path: (path.length, path), default=Path()), step)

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
                self.tally.double_buffers(carry.current, position, step)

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
                offsets = self.generic(placement.own_extents(window.sizes), step)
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
        if family_of(node) is Family.RUNNING:
            self.running(Running(node), var)
            return
        if placement := self.phase_for(node, var, positions):
            positions = [self.phase(var, placement)]
        if depends_on_order(node):
            self.wanted_along[var] = axes_of(chain(*positions))
        # A visit to a scatter looks at all the places that it writes.
        cost = RULES[node.kind].cost(node)
        weight = max(cost, 1) if node.kind in UPDATES else 1
        path = self.after[var].then(Path(cost, misses=_is_looked_up(node, positions)))
        self.lengthen(var, path)
        for position in positions:
            self.visits += weight
            is_tangled = any(c.weight > limits.INDEX_WEIGHT for c in position)
            if is_tangled or self.visits > limits.LOOP_VISITS:
                self.obstacle = Bound.CODE_SIZE
                return
            self.path = path
            self.tally.computes(probe(self.rule(node, var, position), self.ask))

    def phase(self, var: Var, placement: Placement) -> Position:
        """Makes a phase of an array, and gives any element that a thread computes of it."""
        self.phases[var], position = placement, self.sweep(placement, self.around[var])
        self.tally.holds(placement, var)
        self.tally.accesses(placement, position, self.around[var])
        self.read(var, placement)
        return position

    def running(self, running: Running, var: Var) -> None:
        """It is always a phase. If its axis is dealt out, threads hand on their totals."""
        team, alone = self.mapping.team, self.placed(var, Storage.REGISTERS, whole=[running.axis])
        placement = alone.dealt_out(team, self.facts.dimensions.get(var, {}))
        is_unrolled, dealt = self.mapping.is_unrolled(placement.extents), placement.dealt
        if dealt or not is_unrolled:
            placement = replace(placement, storage=Storage.SHARED if dealt else Storage.LOCAL)
        if running.axis in dealt and (team.form.tiles or not is_unrolled):
            self.obstacle = Bound.CROSSES_LANES if team.form.tiles else Bound.CODE_SIZE
        position = self.phase(var, placement)
        axes = self.around[var] | axes_of(position)
        self.path = self.after[var].then(self.exchanges.runs(running, placement, axes))
        self.lengthen(var, self.path)
        self.ask(running.operand, position)

    def phase_for(self, node: Node, var: Var, positions: Sequence[Position]) -> Placement | None:
        """The place of an array, unless it is to be inlined."""
        # A view of one array is never worth a place: reading its source costs no more.
        if (family_of(node) in MOVES and len(node.inputs) == 1) or self.is_streamed(var):
            return None
        around, team = self.around[var], self.mapping.team
        alone = self.placed(var, Storage.REGISTERS)
        demand = sum(self.tally.points(axes_of(position) - around) for position in positions)
        for_terms = self.sides_for_terms(node, alone)
        together = alone.dealt_out(team, self.facts.dimensions.get(var, {}), for_terms)
        if team.form.tiles and together.dealt and terms_of(node) <= limits.INLINED_TERMS:
            is_shared = family_of(node) not in MOVES and _is_read_around(together, positions)
            return replace(together, storage=Storage.SHARED) if is_shared else None
        # Its readers want different results along a side that its terms are to be dealt along.
        is_in_the_way = any(set(for_terms) & {*team.sides_in(axes_of(at))} for at in positions)
        is_repeated = min(demand, alone.held) >= _REPEATED * together.held
        # An array of all pairs had better be computed once for its rows and once for its columns.
        is_large = math.prod(together.own(var.shape)) * var.dtype.itemsize > self.largest_shared
        is_worth_sharing = is_repeated and (terms_of(node) > limits.SHORT_DOMAIN or not is_large)
        is_worth_sharing |= _is_looked_up(node, positions) or self.has_two_orders(node, positions)
        if together.dealt and (is_in_the_way or is_worth_sharing):
            return replace(together, storage=Storage.SHARED)
        if not is_in_the_way and demand == alone.held and self.sums_together(node, alone):
            return alone
        if not is_in_the_way and (demand <= alone.held or node.kind == "step"):
            return None
        placement = together if is_in_the_way else alone
        is_unrolled = self.mapping.is_unrolled([placement.held])
        return placement if is_unrolled else replace(placement, storage=Storage.LOCAL)

    def sums_together(self, node: Node, results: Placement) -> bool:
        """Whether a thread's few long sums had better share a loop, as a force's components do."""
        if not self.mapping.team.sides or not terms_of(node):
            return False
        terms = self.mapping.of_terms(Reduction(node), results.axes)
        is_few = 1 < results.held <= min(limits.TEAM_DOMAIN, self.mapping.longest_unrolled)
        return is_few and not self.mapping.is_unrolled(terms.extents)

    def has_two_orders(self, node: Node, positions: Iterable[Position]) -> bool:
        """Whether two reads of a sum, as in `z - z[k]`, would add its terms in different orders.

        To agree, each thread would have to add up all of `z[k]` by itself.
        """
        if not self.mapping.team.sides or not depends_on_order(node):
            return False
        return len({self.mapping.of_terms(Reduction(node), axes_of(at)) for at in positions}) > 1

    def sides_for_terms(self, node: Node, result: Placement) -> list[Side]:
        """The sides that a reduction had better give to its terms than to its results."""
        team = self.mapping.team
        if not team.sides or team.form.tiles or family_of(node) is not Family.REDUCTION:
            return []
        swept = self.mapping.swept[node.output].values()
        if pinned := [team.pinned[found] for found in swept if found in team.pinned]:
            return pinned
        # As in the gradient of a likelihood: 8 sums of 500 terms would keep only 8 threads busy.
        major, results = team.sides[0], math.prod(result.own(result.shape))
        terms = Reduction(node).length * major.threads / team.threads
        by_terms = results * (terms / major.threads + _COMBINING * math.log2(major.threads))
        return [major] if by_terms < ceil_div(results, major.threads) * terms else []

    def placed(self, var: Var, storage: Storage, whole: Sequence[int] = ()) -> Placement:
        """What a thread needs of an array, to find all that it asks for among its own elements."""
        lanes, sides = set(map(along, self.mapping.lanes)), list(self.mapping.team.sides)
        coordinates: list[Coordinate] = []
        for d, asked in enumerate(map(set, zip(*self.asked[var], strict=True))):
            ways = (side.dealt(var.shape[d]) for side in sides if d not in whole)
            if var.shape[d] == 1:
                coordinates.append(ZERO)
            elif len(asked) == 1 and asked <= lanes and d not in whole:
                coordinates.append(asked.pop())
            else:
                dealt = next((way for way in ways if all(map(way.own_slot, asked))), None)
                sides = [side for side in sides if not dealt or side is not dealt.side]
                coordinates.append(dealt)
        return Placement(storage, var.shape, tuple(coordinates))

    def read(self, var: Var, placement: Placement) -> None:
        around, foreign = self.around.get(var, frozenset()), []
        for position in self.asked.get(var, ()):
            if placement.within(position) is not None and not self.is_filled_in_a_loop(placement):
                self.tally.reads(placement, position, around)
            elif placement.is_in_team(position) and placement.storage in _PUBLISHABLE:
                foreign.append(position)
            else:
                self.obstacle = Bound.CROSSES_LANES
        if foreign:
            self.published.add(var)
            own = self.sweep(placement, around)
            wait = self.exchanges.publishes(var, placement, own, foreign, around)
            self.after[var] = self.after[var].then(wait)

    def is_filled_in_a_loop(self, placement: Placement) -> bool:
        is_shared = placement.storage is Storage.SHARED
        return is_shared and not self.mapping.is_unrolled(placement.extents)

    def rule(self, node: Node, var: Var, position: Position) -> Asking[Value]:
        if family_of(node) is not Family.REDUCTION:
            return RULES[node.kind].element(self.values, node, var, position)
        reduction, around = Reduction(node), self.around[var] | axes_of(position)

        def sweep(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            terms = self.mapping.of_terms(reduction, axes_of(position))
            dtype = monoid.identity.dtype
            term = terms.at(self.generic(terms.extents, around))
            if self.mapping.is_unrolled(terms.extents) and not reduction.is_product:
                self.tally.keeps_terms(terms, axes_of(position))
            serial = Path(terms.held / partial_sums(terms.held))
            self.path = self.path.then(serial).then(self.exchanges.combines(terms, dtype, around))
            elements = yield from ask_all(reduction.elements(position, term))
            total = Unknown(dtype, around | axes_of(term))
            self.tally.computes(accumulate(total, elements, term))
            return Unknown(dtype, around)

        return reduction.result(self.values, sweep)


def _is_read_around(field: Placement, positions: Iterable[Position]) -> bool:
    """Whether threads want it at several distances, and would each compute it that often.

    One with a halo of its own is not, as the last threads would have two stretches of it.
    """
    places = {tuple(position[d] for d in field.dealt) for position in positions}
    moving = [place for place in places if not any(c.is_constant for c in place)]
    fits = all(dealt.slots <= dealt.width for dealt in field.dealt.values())
    return fits and (len(moving) > 1 or any(map(computed_in, places)))


def _is_looked_up(node: Node, positions: Iterable[Position]) -> bool:
    """Whether a step reads its `xs` at places that it computes, and so cannot load them ahead."""
    return node.kind == "step" and any(map(computed_in, positions))
