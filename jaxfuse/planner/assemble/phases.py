"""Builds the phases and reductions of a loop: unrolled if small, and else as inner loops."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxfuse.ir.affine import Axis, Position, Step, all_positions, along, bounds_checks, unflatten
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.values import Carry, Final, Loop, Monoid, Store, Value, axes_of, innermost_step
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.places import InMemory, InRegisters
from jaxfuse.planner.assemble.running import running_results
from jaxfuse.planner.assemble.sharing import team_total
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.mapping import Mapping, Placement
from jaxfuse.planner.mapping.teams import partial_sums
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.evaluator import Evaluator
from jaxfuse.planner.rules.reductions import Accumulate, Reduction, Sweep, terms_of
from jaxfuse.planner.rules.running import Running
from jaxfuse.planner.rules.table import Asking, ask_all
from jaxfuse.planner.rules.values import Values

Axes = frozenset[Axis]


class Domain(NamedTuple):
    """All its points, or the one point that `loop` takes through them."""

    points: list[Position]
    loop: Loop | None


class Phases:
    """`around` always holds the axes of the steps around a phase."""

    def __init__(self, mapping: Mapping, evaluator: Evaluator) -> None:
        self.mapping, self.evaluator, self.values = mapping, evaluator, evaluator.values
        self.loops: list[Loop] = []
        self.stores: list[Store] = []
        self._siblings: dict[Node, list[Position]] = {}  # a thread's results, which share a loop
        self._totals: dict[tuple[Node, Position, Monoid], Value] = {}

    def domain(self, extents: Sequence[int], around: Axes) -> Domain:
        if self.mapping.is_unrolled(extents):
            return Domain(all_positions(extents), None)
        return self.rolled(extents, around)

    def rolled(self, extents: Sequence[int], around: Axes) -> Domain:
        loop = Loop(Step(math.prod(extents), innermost_step(around)), is_phase=True)
        self.loops.append(loop)
        return Domain([unflatten(along(loop.step), extents)], loop)

    def over(self, placement: Placement, around: Axes) -> Domain:
        """The positions at which a thread computes an array."""
        points, loop = self.domain(placement.extents, around | placement.axes)
        return Domain(list(map(placement.at, points)), loop)

    def compute(self, node: Node, var: Var, around: Axes) -> None:
        """Build the phase of an array, and let all that follows read its result."""
        placement = self.mapping.phases[var]
        if family_of(node) is Family.RUNNING:
            elements, loop = self._running(Running(node), placement, around)
        else:
            positions, loop = self.over(placement, around)
            if terms_of(node) and Reduction(node).has_one_pass and self.mapping.team.sides:
                self._siblings[node] = positions if len(positions) <= limits.TEAM_DOMAIN else []
            elements = {at: self.evaluator.compute(var, at) for at in positions}
        if loop is None:
            self.evaluator.held[var] = InRegisters(
                self.values, placement, elements, self.mapping.team
            )
        else:
            make = InMemory.shared if placement.storage is Storage.SHARED else InMemory.local
            memory = make(self.values, placement, var.dtype, around)
            self.stores += memory.stores(elements, around)
            self.evaluator.held[var] = memory.after_loop(loop, around)

    def _running(
        self, running: Running, placement: Placement, around: Axes
    ) -> tuple[dict[Position, Value], Loop | None]:
        """An inner loop takes a thread's sequences one after the other, and carries the total."""
        values, term = self.values, partial(self.evaluator.value, running.operand)
        if self.mapping.is_unrolled(placement.extents):
            terms = {at: term(at) for at in self.over(placement, around).points}
            dealt = placement.dealt.get(running.axis)
            return running_results(values, self.mapping.team, running, dealt, terms), None
        step, monoid = Step(placement.held, innermost_step(around)), running.monoid(values)
        sequence, k = divmod(along(step), running.length)
        others = placement.own(d == running.axis for d in range(len(placement.shape)))
        extents = [1 if is_axis else n for is_axis, n in zip(others, placement.extents)]
        first = placement.at(unflatten(sequence, extents))
        at = running.moved(first, running.length - 1 - k if running.reverse else k)
        element = values.cast(term(at), monoid.identity.dtype)
        total = Carry(element.dtype, around | placement.axes | step.axes | element.axes)
        so_far = values.select(values.holds([k - 1]), total, monoid.identity)
        following = values.apply(monoid.op, so_far, element)
        self.loops.append(Loop(step, (total,), (monoid.identity,), (following,), reduces=monoid.op))
        return {at: values.cast(following, running.node.output.dtype)}, self.loops[-1]

    def reduce(
        self, around: Axes, values: Values, node: Node, out: Var, at: Position
    ) -> Asking[Value]:
        """The rule of a reduction in a loop. The team may deal out its terms."""
        reduction, team = Reduction(node), self.mapping.team
        terms = self.mapping.of_terms(reduction, axes_of(at))
        extents, term_at, sides = terms.extents, terms.at, [x.side for x in terms.dealt.values()]

        def in_a_loop(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            if (node, at, monoid) in self._totals:
                return self._totals[node, at, monoid]
            outside, results = around | axes_of(at), self._siblings.get(node) or [at]
            step = Step(math.prod(extents), innermost_step(outside))
            term = term_at(unflatten(along(step), extents))
            following: dict[Carry, Value] = {}
            for result in results:
                elements = yield from ask_all(reduction.elements(result, term))
                axes = outside.union(axes_of(term), *(element.axes for element in elements))
                total = Carry(monoid.identity.dtype, axes)
                following[total] = accumulate(total, elements, term)
            inits, nexts = (monoid.identity,) * len(results), tuple(following.values())
            self.loops.append(loop := Loop(step, tuple(following), inits, nexts, reduces=monoid.op))
            finals = [Final(total.dtype, total.axes - {step}, loop, total) for total in following]
            if len(results) > 1:
                self._totals |= {(node, x, monoid): final for x, final in zip(results, finals)}
            return finals[results.index(at)]

        own: Sweep = in_a_loop
        if self.mapping.is_unrolled(extents):
            positions = list(map(term_at, all_positions(extents)))
            chains = partial_sums(terms.held) if team.sides else 1
            is_shuffled = any(side.within.extent > 1 for side in sides)
            own = reduction.term_by_term(values, at, positions, not is_shuffled, chains)

        def with_the_team(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            def if_inside(total: Value | None, elements: Sequence[Value], term: Position) -> Value:
                inside = values.holds(bounds_checks(term, terms.shape))
                return values.select(
                    inside, accumulate(total, elements, term), total or monoid.identity
                )

            return team_total(values, team, monoid, (yield from own(monoid, if_inside)), sides)

        return reduction.result(values, with_the_team if sides else own)
