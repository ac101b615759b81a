"""Finds the lanes of a loop: the dimensions along which its state never mixes.

Dimensions that the state flows through unchanged are united into classes. The flow is not described
a second time: each node's own rule is asked for a generic element, and what it asks back is read.
The result is only a proposal. A wrong one fails when a thread is asked for another's state.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from jaxfuse.ir.affine import ZERO, Affine, Axis, Position, Step, along
from jaxfuse.ir.plan import Carry, NonNegative, Value, axes_of, innermost_step, postorder
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Refusal, Var
from jaxfuse.planner.loops.body import Body, State
from jaxfuse.planner.rules import RULES, Family
from jaxfuse.planner.rules.values import Values

ROW_EXTENTS = range(8, limits.SPREAD_TERMS + 1)  # of a sum that neighbouring threads can share
SMALL = 16  # a dimension that a thread rather keeps whole than repeats the loop for
UNBOUNDED = (1 << 31) - 1
USES_INNER_RESULTS = (
    f"it goes on to use what an inner scan of more than {limits.UNROLLED_STEPS} steps has stacked"
)

Coordinates = tuple[Affine | None, ...]


@dataclass(eq=False)
class Layout:
    """Who holds what. Each dimension has a coordinate, or None if a thread holds all of it."""

    lanes: tuple[Axis, ...]
    row: tuple[Axis, ...]
    steps: dict[Body, Axis]  # a scan that carries nothing has a lane for its step
    coordinates: dict[Var, Coordinates]
    in_memory: dict[State, list[Node]]  # large arrays, and the updates that write slices of them


@dataclass(eq=False)
class _Class:
    extent: int
    parent: _Class | None = None
    mixed_by: Node | None = None
    summed_by: list[tuple[Node, int]] = field(default_factory=list)
    coordinate: Affine | None = None

    @property
    def root(self) -> _Class:
        found = self
        while found.parent:
            found = found.parent
        return found

    def unite(self, other: _Class) -> None:
        keep, drop = self.root, other.root
        if keep is not drop:
            drop.parent, keep.mixed_by = keep, keep.mixed_by or drop.mixed_by
            keep.summed_by += drop.summed_by
            keep.coordinate = keep.coordinate or drop.coordinate

    def mix(self, node: Node | None) -> None:
        self.root.mixed_by = self.root.mixed_by or node

    @property
    def culprit(self) -> Node | None:
        return self.mixed_by or (self.summed_by[0][0] if self.summed_by else None)


def find_layout(body: Body, spread_sums: bool) -> Layout:
    return _Analysis(body).layout(spread_sums)


def time_of(body: Body, step: Axis) -> Affine:
    """Where along `xs` and `ys` a step is."""
    return step.extent - 1 - along(step) if body.reverse else along(step)


class _Analysis:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.classes: dict[Var, dict[int, _Class]] = {}  # only where state flows
        self.steps: dict[Body, Axis] = {}
        self.updates = {state: body.updates_of(state) for state in body.states}
        is_map = not body.states and body.length is not None
        self.visit(body, (Axis if is_map else Step)(body.length or UNBOUNDED))
        for state, updates in self.updates.items():
            for update in updates:
                self.keep_whole(state, update)
        for var, dims in self.classes.items():
            roots = [found.root for found in dims.values()]
            for root in roots:
                if roots.count(root) > 1:  # as in an outer product of the state with itself
                    root.mix(var.node)

    # ---- Uniting dimensions ----

    def visit(self, body: Body, step: Axis) -> None:
        self.steps[body] = step
        for state in body.states:
            own = {d: _Class(n) for d, n in enumerate(state.current.shape) if n > 1}
            self.classes[state.current] = self.classes[state.final] = own
            self.unite(state.init, own)
        for node in body.nodes:
            if node.kind == "loop":
                inner, parent = node.params["body"], step if isinstance(step, Step) else None
                self.visit(inner, Step(inner.length or UNBOUNDED, parent))
            elif any(self.classes.get(var) for var in node.inputs):
                self.follow(node)
        for state in body.states:
            self.unite(state.next, self.classes[state.current])
            for d, found in self.classes[state.current].items():
                if body.predicate and d < len(body.predicate.shape):
                    self.flow(found, body.predicate, d)
        for stacked, element in body.stacked.items():
            self.classes[stacked] = {d + 1: c for d, c in self.classes.get(element, {}).items()}
            self.classes[stacked][0] = _Class(step.extent, coordinate=time_of(body, step))

    def keep_whole(self, state: State, update: Node) -> None:
        """A dimension that is written a slice at a time is no lane, or each would run all steps."""
        axes = [Axis(n) for n in update.output.shape]
        _, tested = _probe(update, update.output, tuple(map(along, axes)))
        for d, found in self.classes[state.current].items():
            if axes[d] in tested:
                found.mix(update)

    def unite(self, var: Var, dims: dict[int, _Class]) -> None:
        for d, found in self.classes.get(var, {}).items():
            dims[d].unite(found)

    def flow(self, source: _Class, var: Var, d: int) -> None:
        self.classes.setdefault(var, {}).setdefault(d, source).unite(source)

    def follow(self, node: Node) -> None:
        if RULES[node.kind].family is Family.REDUCTION and node.kind != "dot_general":
            dims = node.params["axes"]
            for d, found in self.classes[node.inputs[0]].items():
                if d in dims:
                    found.root.summed_by.append((node, d))
                else:
                    self.flow(found, node.output, d - sum(other < d for other in dims))
            return
        for out in node.outputs:
            axes = [Axis(n) for n in out.shape]
            asked, tested = _probe(node, out, tuple(map(along, axes)))
            for var, position in asked:
                for d, found in self.classes.get(var, {}).items():
                    axis = position[d].atom
                    whole = isinstance(axis, Axis) and axis.extent == found.extent
                    if not whole or axis in tested:
                        found.mix(node)
                    for out_d, out_axis in enumerate(axes):
                        if out_axis in position[d].axes:
                            source = found if whole else _Class(out_axis.extent, mixed_by=node)
                            self.flow(source, out, out_d)

    # ---- Choosing lanes ----

    def layout(self, spread_sums: bool) -> Layout:
        bodies = list(self.body.nested())
        states = [state for body in bodies for state in body.states]
        placed = [*(state.current for state in states), *self.body.stacked]
        from_state = {c.root for var in placed for c in self.classes[var].values()}
        for var in placed:
            for d, n in enumerate(var.shape):
                if n > 1:
                    self.classes[var].setdefault(d, _Class(n))
        in_step = spread_sums and all(body.predicate is None for body in bodies)
        row = self.choose_row(placed) if in_step else ()
        lanes = self.choose_lanes(placed, from_state)
        step = self.steps[self.body]
        if not isinstance(step, Step):
            lanes = (step, *lanes)
        coordinates = {var: self.coordinates(var) for var in placed}
        self.check_steps(states, coordinates)
        in_memory = {} if row else self.choose_memory(lanes, coordinates)
        self.check_size([state.current for state in states if state not in in_memory], "state")
        for stacked in self.body.stacked:
            self.check_size([stacked], "results of a step")
        return Layout(lanes, row, self.steps, coordinates, in_memory)

    def coordinates(self, var: Var) -> Coordinates:
        classes = self.classes[var]
        return tuple(classes[d].root.coordinate if n > 1 else ZERO for d, n in enumerate(var.shape))

    def choose_memory(
        self, lanes: Sequence[Axis], coordinates: dict[Var, Coordinates]
    ) -> dict[State, list[Node]]:
        """An array that lanes share cannot be read back, so it is there only as a last resort."""
        chosen = {}
        for state, updates in self.updates.items():
            private = all(along(axis) in coordinates[state.current] for axis in lanes)
            if updates and self.held(state.current) > (SMALL if private else limits.LOOP_STATE):
                chosen[state] = updates
        return chosen

    def check_steps(self, states: Sequence[State], coordinates: dict[Var, Coordinates]) -> None:
        """What an inner scan stacks exists one step at a time, so it can only be passed on."""
        carried = {state.current for state in states}
        for var, some in coordinates.items():
            spread = [c for c in some if c is not None and not c.is_constant]
            steps = {axis for axis in axes_of(spread) if isinstance(axis, Step)}
            innermost, repeats = innermost_step(frozenset(steps)), len(set(spread)) < len(spread)
            if innermost and (var in carried or steps - innermost.axes or repeats):
                raise Refusal(USES_INNER_RESULTS)

    def roots(self, var: Var) -> list[_Class]:
        return [self.classes[var][d].root for d in sorted(self.classes[var])]

    def choose_row(self, placed: Sequence[Var]) -> tuple[Axis, ...]:
        summed = [c for var in placed for c in self.roots(var) if c.summed_by and not c.mixed_by]
        fitting = [c for c in summed if c.extent in ROW_EXTENTS and c.coordinate is None]
        if not fitting:
            return ()
        chosen = max(fitting, key=lambda c: c.extent)
        axis = Axis(chosen.extent)
        chosen.coordinate = along(axis)
        for node, d in chosen.summed_by:
            node.params = {**node.params, "row": (d, axis)}
        return (axis,)

    def choose_lanes(self, placed: Sequence[Var], from_state: set[_Class]) -> tuple[Axis, ...]:
        """The free dimensions of the widest array. Those of the others join them where they can."""

        def free(var: Var) -> list[_Class]:
            return [c for c in self.roots(var) if c.culprit is None and c.coordinate is None]

        def worth_a_lane(var: Var) -> list[_Class]:
            return [c for c in free(var) if c in from_state or c.extent > SMALL]

        widest = max(map(worth_a_lane, placed), key=_extent, default=[])
        states = [state.current for body in self.body.nested() for state in body.states]
        for found in [c for c in widest if self.only_repeats(c, widest)]:
            fewer = [c for c in widest if c is not found]
            if sum(self.held(var, fewer) for var in states) <= 2 * SMALL:
                widest = fewer
        axes = tuple(Axis(found.extent) for found in widest)
        for found, axis in zip(widest, axes, strict=True):
            found.coordinate = along(axis)
        for found in dict.fromkeys(c for var in placed for c in free(var)):
            holders = [roots for roots in map(self.roots, placed) if found in roots]
            beside = [other.coordinate for roots in holders for other in roots]
            matches = (along(axis) for axis in axes if axis.extent == found.extent)
            found.coordinate = next((match for match in matches if match not in beside), None)
        return axes

    def only_repeats(self, found: _Class, lanes: Sequence[_Class]) -> bool:
        """Whether each thread along a dimension would compute some lane's state all over again."""
        others = (set(self.roots(state.current)) for state in self.body.states)
        return any(found not in roots and not roots.isdisjoint(lanes) for roots in others)

    def local(self, var: Var) -> Iterator[_Class]:
        return (found for found in self.roots(var) if found.coordinate is None)

    def held(self, var: Var, lanes: Collection[_Class] = ()) -> int:
        """How many of an array's values a thread has, if `lanes` get coordinates too."""
        return _extent([found for found in self.local(var) if found not in lanes])

    def check_size(self, arrays: Sequence[Var], what: str) -> None:
        total = sum(map(self.held, arrays))
        if total <= limits.LOOP_STATE:
            return
        widest = max(self.local(max(arrays, key=self.held)), key=lambda c: c.extent, default=None)
        limit = f"{total} values of {what} in one thread, where the limit is {limits.LOOP_STATE}"
        if widest and widest.culprit:
            raise Refusal(f"it mixes {widest.extent} lanes, which puts {limit}", widest.culprit)
        raise Refusal(f"it needs {limit}")


def _extent(classes: Sequence[_Class]) -> int:
    return math.prod(found.extent for found in classes)


def _probe(
    node: Node, out: Var, position: Position
) -> tuple[list[tuple[Var, Position]], set[Axis]]:
    """The elements that a rule asks for, and the axes that it compares with something."""
    rule = RULES[node.kind].element(Values(), node, out, position)
    asked: list[tuple[Var, Position]] = []
    try:
        asked.append(next(rule))
        while True:
            asked.append(rule.send(Carry(asked[-1][0].dtype, frozenset())))
    except StopIteration as done:
        result: Value = done.value
    except Refusal as refusal:
        raise Refusal(refusal.reason, node) from None
    tests = [value for value in postorder([result]) if isinstance(value, NonNegative)]
    return asked, {axis for test in tests for axis in test.axes}
