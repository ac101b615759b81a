"""Builds a loop into a plan: its state becomes scalars, which each lane carries for itself."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial, reduce

from jaxfuse.ir.affine import Affine, Position, Step, along
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.plan import NO_DATA, Carry, Final, Loop, StepStart, Store, Value, axes_of
from jaxfuse.planner.graph.nodes import Node, Refusal, Var
from jaxfuse.planner.loops.body import Body, State
from jaxfuse.planner.loops.lanes import USES_INNER_RESULTS, Coordinates, Layout, time_of
from jaxfuse.planner.loops.memory import InMemory
from jaxfuse.planner.rules.evaluator import Evaluator, refuse

_ANOTHER_LANE = "it reads the state of another lane or step"

Carries = dict[State, dict[Position, Carry]]


class LoopBuilder:
    def __init__(self, node: Node, evaluator: Evaluator) -> None:
        self.body: Body = node.params["body"]
        self.layout: Layout = node.params["layout"]
        self.evaluator, self.values = evaluator, evaluator.values
        self.loops: list[Loop] = []
        self.updates: list[Store] = []  # of the carries that live in memory
        self.start = StepStart(NO_DATA, self.layout.steps[self.body].axes)
        self._build(self.body)

    def results(self) -> Iterator[tuple[Var, list[Position]]]:
        """Each result that threads hold in registers, and the positions that one thread has."""
        for state in self.body.states:
            if state not in self.layout.in_memory:
                yield state.final, self._owned(state.current)
        for stacked in self.body.stacked:
            yield stacked, self._owned(stacked)

    def _owned(self, var: Var) -> list[Position]:
        choices = zip(self.layout.coordinates[var], var.shape, strict=True)
        return list(itertools.product(*([c] if c else map(Affine, range(n)) for c, n in choices)))

    def _build(self, body: Body) -> None:
        evaluator, step = self.evaluator, self.layout.steps[body]
        count = self.values.index(along(step), I32)
        evaluator.held[body.count] = lambda _: count
        # Inside a map, a loop's state differs from step to step of the map, which are lanes.
        when = step.axes | self.layout.steps[self.body].axes
        carries: Carries = {}
        for state in body.states:
            coordinates = self.layout.coordinates[state.current]
            if state in self.layout.in_memory:
                evaluator.held[state.current] = partial(self._from_memory, state)
                evaluator.held[state.final] = refuse
                continue
            owned = self._owned(state.current)
            carries[state] = {at: Carry(state.current.dtype, axes_of(at) | when) for at in owned}
            evaluator.held[state.current] = partial(self._pick, coordinates, carries[state])
        for stacked, element in body.stacked.items():
            evaluator.held[stacked] = partial(self._at_this_step, body, element)
        for inner in body.inner():
            self._build(inner)
        if isinstance(step, Step):
            self._close(body, step, carries)

    def _close(self, body: Body, step: Step, carries: Carries) -> None:
        value = self.evaluator.value
        scalars = {carry: (s, at) for s, held in carries.items() for at, carry in held.items()}
        inits = tuple(value(state.init, at) for state, at in scalars.values())
        nexts = {carry: value(state.next, at) for carry, (state, at) in scalars.items()}
        condition = None
        if body.predicate:
            rank = len(body.predicate.shape)
            lanes = [at[:rank] for state in body.states for at in self._owned(state.current)]
            tests = {lane: value(body.predicate, lane) for lane in lanes or [()]}
            condition = reduce(partial(self.values.apply, "or"), tests.values())
            if len(tests) > 1:  # one thread holds several lanes, which stop at different times
                if len(carries) < len(body.states):
                    raise Refusal("lanes that stop at different steps share an array")
                for carry, (_, at) in scalars.items():
                    nexts[carry] = self.values.select(tests[at[:rank]], nexts[carry], carry)
            if body.enabled:
                condition = self.values.all([condition, value(body.enabled, ())])
        loop = Loop(step, tuple(scalars), inits, tuple(nexts.values()), condition)
        if body is self.body and self.layout.in_memory:
            stacked = [value(var, at) for var in body.stacked for at in self._owned(var)]
            copies, self.updates = InMemory(self.layout, self.evaluator).write(loop, stacked)
            self.loops[:0] = copies
        self.loops.append(loop)
        for state, held in carries.items():
            finals = {at: Final(c.dtype, c.axes - {step}, loop, c) for at, c in held.items()}
            coordinates = self.layout.coordinates[state.current]
            self.evaluator.held[state.final] = partial(self._pick, coordinates, finals)

    def _pick(
        self, coordinates: Coordinates, held: Mapping[Position, Value], position: Position
    ) -> Value:
        """An element of state in registers. A computed index becomes a chain of selects."""
        if position in held:
            return held[position]
        _check_own(coordinates, position)
        chosen: Value | None = None
        for at, scalar in held.items():
            gaps = [a - b for a, b in zip(position, at, strict=True)]
            if all(gap.lo <= 0 <= gap.hi for gap in gaps):
                hit = self.values.holds(check for gap in gaps for check in (gap, -gap))
                chosen = self.values.select(hit, scalar, chosen or scalar)
        return chosen or next(iter(held.values()))

    def _at_this_step(self, body: Body, element: Var, position: Position) -> Value:
        if position[0] != time_of(body, self.layout.steps[body]):
            raise Refusal(_ANOTHER_LANE if body is self.body else USES_INNER_RESULTS)
        return self.evaluator.value(element, position[1:])

    def _from_memory(self, state: State, position: Position) -> Value:
        _check_own(self.layout.coordinates[state.current], position)
        return self.values.load(state.final.buffer, position, self.start)


def _check_own(coordinates: Coordinates, position: Position) -> None:
    if any(own not in (None, asked) for own, asked in zip(coordinates, position, strict=True)):
        raise Refusal(_ANOTHER_LANE)
