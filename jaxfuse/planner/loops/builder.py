"""Builds a loop into a plan: its state becomes scalars, which each lane carries for itself."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from jaxfuse.ir.affine import ZERO, Affine, Position, Step, along, unflatten
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.plan import Carry, Final, Load, Loop, Store, Value, axes_of, postorder
from jaxfuse.planner import limits
from jaxfuse.planner.evaluator import Evaluator
from jaxfuse.planner.graph import Node, Refusal, Var
from jaxfuse.planner.loops.body import Body, State
from jaxfuse.planner.loops.lanes import Layout, time_of, updates_of
from jaxfuse.planner.rules.indexing import windows

Coordinates = Sequence[Affine | None]
_ANOTHER_LANE = "it reads the state of another lane or step"


class LoopBuilder:
    def __init__(self, node: Node, evaluator: Evaluator) -> None:
        self.body: Body = node.params["body"]
        self.layout: Layout = node.params["layout"]
        self.evaluator, self.values = evaluator, evaluator.values
        self.loops: list[Loop] = []
        self.updates: list[Store] = []  # of the carries that live in memory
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
        when = step.axes | (
            self.layout.steps[self.body].axes
            if self.layout.steps[self.body].extent > 1
            else frozenset()
        )
        carries: dict[State, dict[Position, Carry]] = {}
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
        for node in body.nodes:
            if node.kind == "loop":
                self._build(node.params["body"])
        if isinstance(step, Step):
            self._close(body, step, carries)

    def _close(self, body: Body, step: Step, carries: dict[State, dict[Position, Carry]]) -> None:
        value = self.evaluator.value
        scalars = [(s, at, carry) for s, held in carries.items() for at, carry in held.items()]
        nexts = [value(state.next, at) for state, at, _ in scalars]
        condition = None
        if body.predicate:
            rank = len(body.predicate.shape)
            owned = [at for state in body.states for at in self._owned(state.current)]
            tests = {at[:rank]: value(body.predicate, at[:rank]) for at in owned or [()]}
            condition = reduce(partial(self.values.apply, "or"), tests.values())
            if len(tests) > 1:  # one thread holds several lanes, which stop at different times
                if self.layout.in_memory:
                    raise Refusal("lanes that stop at different steps share an array")
                nexts = [
                    self.values.select(tests[at[:rank]], new, carry)
                    for new, (_, at, carry) in zip(nexts, scalars, strict=True)
                ]
            if body.enabled:
                condition = self.values.all([condition, value(body.enabled, ())])
        inits = tuple(value(state.init, at) for state, at, _ in scalars)
        loop = Loop(step, tuple(carry for _, _, carry in scalars), inits, tuple(nexts), condition)
        self._update_in_memory([s for s in body.states if s in self.layout.in_memory], loop)
        self.loops.append(loop)
        for state, held in carries.items():
            finals = {at: Final(c.dtype, c.axes - {step}, loop, c) for at, c in held.items()}
            coordinates = self.layout.coordinates[state.current]
            self.evaluator.held[state.final] = partial(self._pick, coordinates, finals)

    def _pick(
        self,
        coordinates: Coordinates,
        held: dict[Position, Carry] | dict[Position, Final],
        position: Position,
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
            raise Refusal(_ANOTHER_LANE)
        return self.evaluator.value(element, position[1:])

    def _from_memory(self, state: State, position: Position) -> Value:
        _check_own(self.layout.coordinates[state.current], position)
        return self.values.load(state.final.buffer, position, self.layout.steps[self.body].axes)

    def _update_in_memory(self, states: Sequence[State], loop: Loop) -> None:
        """Write only the windows that a step changes, after a first copy of all the rest."""
        stores = {state: self._window_stores(state, loop.step) for state in states}
        written = [store for some in stores.values() for store in some]
        roots = [*loop.body, *(value for store in written for value in store.operands)]
        if states:
            roots += [
                self.evaluator.value(v, at) for v in self.body.stacked for at in self._owned(v)
            ]
        read = {value.buffer for value in postorder(roots) if isinstance(value, Load)}
        for state in states:
            fills = not loop.condition and _fills(stores[state], loop.step, state.final)
            if state.final.buffer in read or not fills:
                self._copy_init(state)
        self.updates += written

    def _window_stores(self, state: State, step: Step) -> list[Store]:
        coordinates, positions = self.layout.coordinates[state.current], []
        corner = tuple(c or ZERO for c in coordinates)
        for update in updates_of(state):
            for window, _ in self.evaluator.run(windows(self.values, update, corner)):
                spans = zip(coordinates, window.corner, window.sizes, strict=True)
                choices = [[c] if c else [start + k for k in range(n)] for c, start, n in spans]
                if len(positions) + math.prod(map(len, choices)) > limits.LOOP_STATE:
                    raise Refusal(f"it writes over {limits.LOOP_STATE} values a step", update)
                positions += itertools.product(*choices)
        return [
            Store(
                state.final.buffer,
                at,
                self.evaluator.value(state.next, at),
                axes_of(at) | step.axes,
            )
            for at in dict.fromkeys(positions)
        ]

    def _copy_init(self, state: State) -> None:
        coordinates = self.layout.coordinates[state.current]
        shape = [n for c, n in zip(coordinates, state.init.shape, strict=True) if c is None]
        step = Step(math.prod(shape))
        local = iter(unflatten(along(step), shape))
        at = tuple(c or next(local) for c in coordinates)
        self.loops.insert(0, Loop(step))
        self.updates.append(
            Store(state.final.buffer, at, self.evaluator.value(state.init, at), axes_of(at))
        )


def _fills(stores: Sequence[Store], step: Step, array: Var) -> bool:
    """Whether the steps write every element: each its own slice, and as many as there are."""
    times = (along(step), step.extent - 1 - along(step))
    plain = all(
        sum(c in times for c in store.position) == 1
        and all(c in times or c.is_constant or c.atom in c.axes - {step} for c in store.position)
        for store in stores
    )
    same_dim = (
        len(
            {
                tuple(c for c in s.position if c in times) + tuple(c in times for c in s.position)
                for s in stores
            }
        )
        == 1
    )
    return (
        plain
        and same_dim
        and array.size == sum(math.prod(a.extent for a in s.axes) for s in stores)
    )


def _check_own(coordinates: Coordinates, position: Position) -> None:
    if any(
        own is not None and own != asked for own, asked in zip(coordinates, position, strict=True)
    ):
        raise Refusal(_ANOTHER_LANE)


def refuse(_: Position) -> Value:
    raise Refusal("it reads an element that another thread computes")
