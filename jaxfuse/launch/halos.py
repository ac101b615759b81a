"""Finds what the threads of a tile can read within their own block, and for how many steps.

To the plan a team is one array of threads. Each block runs a tile of it, and with its *ghosts* the
borders of the tiles around. A thread that reads a neighbour then stays in shared memory. The ghosts
at the rim have no neighbour, so wrong values creep inwards. Before those reach a thread that the
block owns, the ghosts' state is *refreshed* from the blocks that own it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxfuse.ir.affine import Affine, Axis, along, distance_around
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import Plan, once_per_plan
from jaxfuse.ir.values import (
    AfterLoop,
    Apply,
    Buffer,
    Carry,
    Final,
    Load,
    LocalBuffer,
    Loop,
    NonNegative,
    Published,
    Reduce,
    Store,
    Value,
    postorder,
)

LONGEST_PERIOD = 64  # steps, past which a refresh costs next to nothing

Shift = tuple[int, ...]  # from a thread to the one that it reads, along each axis of the row
Box = tuple[range, ...]  # of threads
Depths = tuple[int, ...]  # threads with wrong values, from the low and the high end of each axis


@dataclass(frozen=True)
class Halos:
    near: Mapping[Load, Shift] = field(default_factory=dict)  # all others go through global memory
    # Of the threads that could do a store alike, the one that is nearest to what it stores.
    homes: Mapping[Store, Mapping[Axis, int]] = field(default_factory=dict)
    stale: Mapping[Loop, tuple[Carry, ...]] = field(default_factory=dict)  # what needs refreshing
    innermost: frozenset[Loop] = frozenset()  # the others refresh on every step
    period: int = LONGEST_PERIOD  # the most steps that these can take without


@once_per_plan
def halos_of(plan: Plan) -> Halos:
    if not plan.tiles:
        return Halos()
    homes = dict(_homes(plan))
    demands = _demands(plan, homes)
    shifts = ((load, _shift(plan, load, demands.get(load))) for load in plan.loads)
    near = {load: shift for load, shift in shifts if shift is not None}
    creep, halos = _Creep(plan, near), Halos()
    for period in range(1, LONGEST_PERIOD + 1):
        if not creep.step():
            break
        halos = Halos(near, homes, creep.stale_carries(), creep.innermost, period)
    return halos


def _read_along(load: Load) -> dict[Axis, Affine] | None:
    """Which thread a load reads, if it is of an array to which each gives one value."""
    if not isinstance(load.after, Published) or len(load.after.stores) > 1:
        return None
    writers = [coordinate.atom for coordinate in load.after.stores[0].position]
    axes = [axis for axis in writers if type(axis) is Axis]
    return dict(zip(axes, load.position, strict=True)) if axes == writers else None


def _homes(plan: Plan) -> Iterator[tuple[Store, dict[Axis, int]]]:
    """Stores that may meet in an element share one, as no barrier comes between two writes."""
    by_buffer: dict[Buffer, list[Store]] = {}
    for store in plan.stores:
        by_buffer.setdefault(store.buffer, []).append(store)
    for stores in by_buffer.values():
        forms = {(x.axes, *(None if c.is_constant else c for c in x.position)) for x in stores}
        are_apart = len(forms) == 1 and len({x.position for x in stores}) == len(stores)
        for some in ([store] for store in stores) if are_apart else [stores]:
            home = _home(plan, some)
            yield from ((x, {a: n for a, n in home.items() if a not in x.axes}) for x in some)


def _home(plan: Plan, stores: Sequence[Store]) -> dict[Axis, int]:
    """For `ys[t] = u[100]` it is the row of threads that has `u[100]`."""
    absent = [axis for axis in plan.row if any(axis not in store.axes for store in stores)]
    stored = [value for store in stores for value in store.operands if absent]
    cone = postorder(stored, lambda value: isinstance(value, Apply))
    read = (_read_along(value) or {} for value in cone if isinstance(value, Load))
    fixed = {axis: at.offset for each in read for axis, at in each.items() if at.is_constant}
    return {axis: min(max(fixed.get(axis, 0), 0), axis.hi) for axis in absent}


def _demands(plan: Plan, homes: Mapping[Store, Mapping[Axis, int]]) -> dict[Value, Box]:
    """The threads in which each value matters. In `u.at[0].set(u[1])`, `u[1]` does in one row."""
    everywhere, demands = tuple(range(axis.extent) for axis in plan.row), dict[Value, Box]()

    def need(value: Value, box: Box) -> None:
        if all(box):
            pairs = zip(box, demands.get(value, box), strict=True)
            demands[value] = tuple(range(min(a[0], b[0]), max(a.stop, b.stop)) for a, b in pairs)

    for loop in plan.loops:
        for value in (*loop.inits, *loop.body):
            need(value, everywhere)
    for store, home in homes.items():
        box = tuple(range(home[a], home[a] + 1) if a in home else range(a.extent) for a in plan.row)
        for value in store.operands:
            need(value, everywhere if isinstance(store.buffer, LocalBuffer) else box)
    for value in filter(demands.__contains__, reversed(plan.values)):
        own = everywhere if isinstance(value, Published | Reduce | AfterLoop) else demands[value]
        boxes = [own] * len(value.operands)
        if isinstance(value, Apply) and value.op is OPS["select"]:
            boxes[1:] = (_where(plan, own, value.arguments[0], case) for case in (False, True))
        for operand, where in zip(value.operands, boxes, strict=True):
            need(operand, where)
    return demands


def _where(plan: Plan, box: Box, condition: Value, outcome: bool) -> Box:
    """A box around the threads in which a condition can have that outcome."""
    if isinstance(condition, Apply) and condition.op is OPS["and"] and outcome:
        first, second = condition.arguments
        return _where(plan, _where(plan, box, first, True), second, True)
    if not isinstance(condition, NonNegative) or len(condition.affine.terms) != 1:
        return box
    check = condition.affine if outcome else -1 - condition.affine
    ((tested, factor),) = check.terms.items()

    def narrowed(threads: range) -> range:
        if factor > 0:
            return range(max(threads.start, -(check.offset // factor)), threads.stop)
        return range(threads.start, min(threads.stop, check.offset // -factor + 1))

    return tuple(
        narrowed(r) if axis is tested else r for axis, r in zip(plan.row, box, strict=True)
    )


def _shift(plan: Plan, load: Load, demand: Box | None) -> Shift | None:
    """None unless all threads that need a load find it at one distance, within their ghosts."""
    if (read := _read_along(load)) is None:
        return None
    if demand is None:
        return (0,) * len(plan.row)
    shift = []
    for axis, tile, threads in zip(plan.row, plan.tiles, demand, strict=True):
        at = read.get(axis, along(axis))
        reader = Affine(threads[0]) if at.is_constant and len(threads) == 1 else along(axis)
        distance = distance_around(reader, at, axis.extent)
        if distance is None or abs(distance) > (tile.ghosts or axis.extent):
            return None
        shift.append(distance)
    return tuple(shift)


class _Creep:
    """Follows wrong values inwards, a step of the innermost loops at a time."""

    def __init__(self, plan: Plan, near: Mapping[Load, Shift]) -> None:
        self.plan, self.near = plan, near
        self.margins: Depths = tuple(tile.ghosts for tile in plan.tiles for _ in "lh")
        self.fresh: Depths = (0,) * len(self.margins)
        moving = frozenset[Axis]().union(*(load.axes for load in near))
        self.drifting = [loop for loop in plan.loops if loop.step in moving]
        outer = {loop.step.parent for loop in self.drifting}
        self.innermost = frozenset(loop for loop in self.drifting if loop.step not in outer)
        self.depths: dict[Value, Depths] = {}
        self.aged: dict[Value, Depths] = {}  # of the carries, as the last step has left them
        self.read = _read_by_neighbours(plan, near)
        self.carries = {
            carry: (loop, init, following)
            for loop in plan.loops
            for carry, init, following in zip(loop.carries, loop.inits, loop.nexts, strict=True)
        }

    def step(self) -> bool:
        """Whether all that the owners hand on is still right after one more."""
        for carry, (loop, _, following) in self.carries.items():
            self.aged[carry] = self._of(following) if loop in self.innermost else self.fresh
        while self._spread():
            pass
        is_right = (self._is_within(value, self.margins) for value in self._handed_on())
        kept = _kept_in_memory(self.plan)
        return all(is_right) and all(self._is_within(value, self.fresh) for value in kept)

    def _spread(self) -> bool:
        """Goes over all values. Tells whether that has made some carry more wrong."""
        self.depths |= (before := self._of_carries())
        for value in self.plan.values:
            if value not in before:
                self.depths[value] = self._computed(value)
        return self._of_carries() != before

    def _of_carries(self) -> dict[Value, Depths]:
        """A loop that reads no neighbour only hands on what comes into it, for however long."""
        return {
            carry: _deepest(
                [self._of(init), self.aged[carry] if loop in self.drifting else self._of(x)]
            )
            for carry, (loop, init, x) in self.carries.items()
        }

    def stale_carries(self) -> dict[Loop, tuple[Carry, ...]]:
        """Only those that neighbours come to read. What a ghost adds to a total is never used."""

        def of(loop: Loop) -> Iterator[Carry]:
            for carry, *sources in zip(loop.carries, loop.inits, loop.nexts, strict=True):
                if carry in self.read and any(any(self._of(source)) for source in sources):
                    yield carry

        return {loop: stale for loop in self.drifting if (stale := tuple(of(loop)))}

    def _of(self, value: Value) -> Depths:
        return self.depths.get(value, self.fresh)

    def _is_within(self, value: Value, margins: Depths) -> bool:
        return all(depth <= most for depth, most in zip(self._of(value), margins, strict=True))

    def _computed(self, value: Value) -> Depths:
        if isinstance(value, Load) and value.after and value in self.near:
            moves = (move for distance in self.near[value] for move in (-distance, distance))
            ends = zip(self._of(value.after), moves, self.margins, strict=True)
            return tuple(max(depth + move, 0) if margin else 0 for depth, move, margin in ends)
        if isinstance(value, Final) and value.loop in self.drifting:
            return self.fresh if value.carry in self.read else self.margins
        if isinstance(value, Reduce):
            return self.fresh
        of_owners = value.after if isinstance(value, Load) else None
        return _deepest([self.fresh, *(self._of(x) for x in value.operands if x is not of_owners)])

    def _handed_on(self) -> Iterator[Value]:
        plan = self.plan
        yield from (value for loop in plan.loops for value in (*loop.inits, *loop.body))
        yield from (value for store in plan.stores for value in store.operands)
        yield from (reduction.operand for reduction in plan.reductions)
        far = (load.after for load in plan.loads if load not in self.near)
        yield from (moment for moment in far if isinstance(moment, Published))


def _kept_in_memory(plan: Plan) -> Iterator[Value]:
    """What threads put into their own arrays, which no refresh reaches."""
    local = (store for store in plan.stores if isinstance(store.buffer, LocalBuffer))
    return (value for store in local for value in store.operands)


def _read_by_neighbours(plan: Plan, near: Iterable[Load]) -> set[Value]:
    """All that near loads are made of, in any later step."""
    sources: dict[Value, list[Value]] = {
        carry: pair for x in plan.loops for carry, *pair in zip(x.carries, x.inits, x.nexts)
    }

    def operands(value: Value) -> Iterable[Value]:
        return [value.carry] if isinstance(value, Final) else sources.get(value, value.operands)

    return set(postorder([*near, *_kept_in_memory(plan)], operands=operands))


def _deepest(found: list[Depths]) -> Depths:
    return tuple(map(max, zip(*found, strict=True)))
