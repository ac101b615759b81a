"""The plan IR: scalar SSA over a domain of axes.

A value is a dtype and the set of axes that it varies over. That set is also its place in the
program: a value lives in the innermost loop whose `Step` it varies over, once per row if it varies
over no row axis, and so on. There are therefore no blocks to keep in step with the data flow, and
hoisting is not a pass. `order` says when memory is read and written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from operator import attrgetter
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from jaxfuse.ir.affine import Affine, Atom, Axis, Position, Step, bounds_checks, flatten
from jaxfuse.ir.ops import OPS, Op

T = TypeVar("T")

WHILE_STEPS = 100  # what estimates take for a while loop, whose steps nobody knows
NO_DATA = np.dtype("V0")  # of a value that only marks a moment


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major array in device memory."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Temporary(Buffer):
    """An array that lives inside the kernel. Each point of `owners` has one."""

    owners: frozenset[Axis]


@dataclass(frozen=True, eq=False)
class LocalBuffer(Temporary):
    """One in local memory, which only its thread sees."""


@dataclass(frozen=True, eq=False)
class SharedBuffer(Temporary):
    """One in shared memory, which all threads of a team see. Only lanes own it."""


@dataclass(frozen=True, eq=False)
class Table(Buffer):
    """A small array that is part of the code, and so no parameter of the kernel."""

    bits: bytes

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self.bits, self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    dtype: np.dtype
    axes: frozenset[Axis]

    @property
    def affines(self) -> tuple[Affine, ...]:
        return ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return computed_in(self.affines)

    @property
    def cost(self) -> int:
        """About how many instructions it takes."""
        return 0


@dataclass(frozen=True)
class Computed(Atom):
    """A value used as an index, already clamped to `[0, limit]`. This is what gives gathers."""

    value: Value
    limit: int

    @property
    def hi(self) -> int:
        return self.limit

    @property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    scalar: np.generic


@dataclass(frozen=True, eq=False, repr=False)
class Index(Value):
    """An index expression as a number."""

    affine: Affine

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.affine,)


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Index):
    """Whether an index expression is at least zero."""


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """An element of a buffer, or zero outside its shape. That gives pad and concatenate."""

    buffer: Buffer
    position: Position
    after: Moment | None = None  # when it reads, if the plan writes the buffer

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*([self.after] if self.after else []), *computed_in(self.affines))

    @cached_property
    def offset(self) -> Affine:
        return flatten(self.position, self.buffer.shape)

    @cached_property
    def guards(self) -> tuple[Affine, ...]:
        return bounds_checks(self.position, self.buffer.shape)

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.offset, *self.guards)

    @property
    def cost(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Value):
    op: Op
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    @property
    def cost(self) -> int:
        return self.op.cost


@dataclass(frozen=True)
class Monoid:
    op: Op
    identity: Const


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Value):
    """`operand` combined over the row of its plan. In a team, over some axes within a warp."""

    monoid: Monoid
    operand: Value
    over: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.operand,)

    @property
    def cost(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Carry(Value):
    """A piece of a loop's state, as it is at the start of a step."""


@dataclass(frozen=True, eq=False, repr=False)
class StepStart(Value):
    """The moment at which a step begins: what a carry is to registers, this is to memory."""


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """`step.extent` steps or, given a condition, as many as it holds for in each lane."""

    step: Step
    carries: tuple[Carry, ...] = ()
    inits: tuple[Value, ...] = ()
    nexts: tuple[Value, ...] = ()
    condition: Value | None = None
    after: tuple[AfterLoop, ...] = ()  # the loops that put its initial state into memory
    is_phase: bool = False  # its steps are the points of a phase, and independent of each other
    reduces: Op | None = None  # or they are the terms of a reduction
    may_overrun: bool = False  # a lane whose condition fails may go on for as long as others do

    @property
    def body(self) -> tuple[Value, ...]:
        return (*([self.condition] if self.condition else []), *self.nexts)


@dataclass(frozen=True, eq=False, repr=False)
class AfterLoop(Value):
    """The moment at which a loop has ended, and done all its stores."""

    loop: Loop

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.loop.after, *self.loop.inits, *self.loop.body)


@dataclass(frozen=True, eq=False, repr=False)
class Final(AfterLoop):
    """A carry after the last step."""

    carry: Carry


@dataclass(frozen=True, eq=False, repr=False)
class Store:
    """Writes `value` at `position`, once for each point of `axes`, unless that is outside."""

    buffer: Buffer
    position: Position
    value: Value
    axes: frozenset[Axis]

    @cached_property
    def offset(self) -> Affine:
        return flatten(self.position, self.buffer.shape)

    @cached_property
    def guards(self) -> tuple[Affine, ...]:
        return bounds_checks(self.position, self.buffer.shape)

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.offset, *self.guards)

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value, *computed_in(self.affines))


@dataclass(frozen=True, eq=False, repr=False)
class Published(Value):
    """The moment at which each thread of a team has put its part of an array into shared memory.

    Like any value it is made once and never changed, so it needs no place in the order of stores.
    """

    buffer: SharedBuffer
    stores: tuple[Store, ...]

    @property
    def affines(self) -> tuple[Affine, ...]:
        return tuple(affine for store in self.stores for affine in store.affines)

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(value for store in self.stores for value in store.operands)

    @property
    def cost(self) -> int:
        return len(self.stores)


Moment = StepStart | AfterLoop | Published


@dataclass(frozen=True, eq=False, repr=False)
class Partial(Store):
    """A reduction over `Plan.split` that a later plan finishes, so that it needs no atomics.

    The buffer's first dimension counts partial results, and `position` starts with a zero there.
    Which points each one gets is the schedule's choice: combined, they give the whole.
    """

    monoid: Monoid


@dataclass(frozen=True)
class TeamForm:
    """How a team meets the blocks of a launch, and the lanes."""

    blocks: int = 1  # more than one are a cluster
    problems: int = 1  # that it takes side by side, with one copy of their weights


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What is computed over one domain.

    The points of `lanes` are independent. Those of `row` meet in `Reduce` nodes. `split` is empty,
    or it is the lanes (sums down the columns), or the row (of a plan with no `Reduce`).

    With a `team`, each point of the row is one thread of it, in row-major order.
    """

    lanes: tuple[Axis, ...]
    row: tuple[Axis, ...]
    stores: tuple[Store, ...]
    loops: tuple[Loop, ...] = ()  # those of one parent are listed in the order that they run in
    split: tuple[Axis, ...] = ()
    team: TeamForm | None = None

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """Every value, after its operands."""
        roots = [value for loop in self.loops for value in (*loop.after, *loop.inits, *loop.body)]
        roots += [value for store in self.stores for value in store.operands]
        return tuple(postorder(roots))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(value for value in self.values if isinstance(value, Load))

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        """Those to operands and results."""
        every: tuple[Load | Store, ...] = (*self.loads, *self.stores)
        return tuple(x for x in every if not isinstance(x.buffer, Temporary | Table))

    @cached_property
    def local_buffers(self) -> tuple[LocalBuffer, ...]:
        stored = dict.fromkeys(store.buffer for store in self.stores)
        return tuple(buffer for buffer in stored if isinstance(buffer, LocalBuffer))

    @cached_property
    def shared_buffers(self) -> tuple[SharedBuffer, ...]:
        published = (value.buffer for value in self.values if isinstance(value, Published))
        written = dict.fromkeys([*(store.buffer for store in self.stores), *published])
        return tuple(buffer for buffer in written if isinstance(buffer, SharedBuffer))

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        return tuple(dict.fromkeys(x.buffer for x in self.loads if isinstance(x.buffer, Table)))

    @cached_property
    def reductions(self) -> tuple[Reduce, ...]:
        return tuple(value for value in self.values if isinstance(value, Reduce))

    @cached_property
    def selects(self) -> tuple[Apply, ...]:
        return tuple(v for v in self.values if isinstance(v, Apply) and v.op is OPS["select"])

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(x.buffer for x in self.accesses if isinstance(x, Store)))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        loads = (x for x in self.accesses if isinstance(x, Load))
        return tuple(dict.fromkeys(load.buffer for load in loads if load.after is None))

    @property
    def size(self) -> int:
        return extent_of((*self.lanes, *self.row))

    @cached_property
    def instructions(self) -> int:
        """About how many one point takes, if each loop ran once."""
        return sum(value.cost for value in self.values)

    @property
    def work(self) -> int:
        """About how many instructions all points take."""
        return self.size * sum(value.cost * self.repeats(value.axes) for value in self.values)

    def repeats(self, axes: frozenset[Axis]) -> int:
        """About how often the loops run something that varies over `axes`."""
        around = (loop for loop in self.loops if loop.step in axes)
        return math.prod(WHILE_STEPS if loop.condition else loop.step.extent for loop in around)

    @property
    def overruns(self) -> bool:
        return any(loop.may_overrun for loop in self.loops)

    @property
    def diverges(self) -> bool:
        """Whether lanes must leave a loop at different times."""
        conditions = (x.condition for x in self.loops if x.condition and not x.may_overrun)
        return any(not condition.axes.isdisjoint(self.lanes) for condition in conditions)

    @property
    def teams_part(self) -> bool:
        """Whether they may leave a loop at different times, as spare ones do beside a lone one."""
        has_while = any(loop.condition for loop in self.loops)
        return self.team is not None and has_while and (self.diverges or not self.lanes)

    @property
    def splits_lanes(self) -> bool:
        return bool(self.split) and self.split != self.row

    @property
    def partials(self) -> int:
        """How many partial results each split reduction leaves."""
        return next((s.buffer.shape[0] for s in self.stores if isinstance(s, Partial)), 0)

    @cached_property
    def affines(self) -> tuple[Affine, ...]:
        """Each distinct index expression, down to the operands of divisions."""
        nodes: tuple[Value | Store, ...] = (*self.values, *self.stores)
        whole = dict.fromkeys(affine for node in nodes for affine in node.affines)
        return tuple(dict.fromkeys(part for affine in whole for part in affine.parts()))


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """Independent plans that share one launch."""

    name: str
    plans: tuple[Plan, ...]
    in_place: dict[Buffer, Buffer] = field(default_factory=dict)  # input: the output that takes it

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for plan in self.plans for buffer in plan.inputs))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(buffer for plan in self.plans for buffer in plan.outputs)

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        nodes = [node for plan in self.plans for node in (*plan.values, *plan.stores)]
        applied = [node.op for node in nodes if isinstance(node, Apply)]
        combining = [node.monoid.op for node in nodes if isinstance(node, Reduce | Partial)]
        return tuple(dict.fromkeys([*applied, *combining]))

    @property
    def aliases(self) -> dict[int, int]:
        """`in_place` by operand and result numbers."""
        result = {buffer: i for i, buffer in enumerate(self.outputs)}
        return {
            i: result[self.in_place[b]] for i, b in enumerate(self.inputs) if b in self.in_place
        }


def once_per_plan(analysis: Callable[[Plan], T]) -> Callable[[Plan], T]:
    """Keeps each result for as long as its plan lives. A tree of arrays has hundreds of plans."""
    found: WeakKeyDictionary[Plan, T] = WeakKeyDictionary()

    @wraps(analysis)
    def recalled(plan: Plan) -> T:
        if plan not in found:
            found[plan] = analysis(plan)
        return found[plan]

    return recalled


def extent_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def stride_in(row: Sequence[Axis], some: frozenset[Axis]) -> int:
    """How far apart the points of some neighbouring axes of a row are."""
    return extent_of(row[max(map(row.index, some)) + 1 :])


def axes_of(position: Iterable[Affine]) -> frozenset[Axis]:
    return frozenset().union(*(coordinate.axes for coordinate in position))


def steps_in(axes: frozenset[Axis]) -> frozenset[Step]:
    return frozenset(axis for axis in axes if isinstance(axis, Step))


def innermost_step(axes: frozenset[Axis]) -> Step | None:
    """The loop that something varying over `axes` lives in."""
    return max(steps_in(axes), key=lambda step: len(step.axes), default=None)


def needs_its_own_end(stores: Iterable[Store], others: Iterable[Store] = ()) -> bool:
    """Whether a store in a loop waits for that loop to end, perhaps by way of other loops.

    A loop has ended only once all its stores are done, those among `others` too.
    """
    roots: dict[frozenset[Step], list[Value]] = {}
    for store in stores:
        roots.setdefault(steps_in(store.axes), []).extend(store.operands)
    stored: dict[Step, list[Value]] = {}
    for steps, values in (*roots.items(), *((steps_in(s.axes), s.operands) for s in others)):
        for step in steps:
            stored.setdefault(step, []).extend(values)

    def awaited(value: Value) -> Iterable[Value]:
        inside = stored.get(value.loop.step, ()) if isinstance(value, AfterLoop) else ()
        return (*value.operands, *inside)

    return any(
        isinstance(found, AfterLoop) and found.loop.step in steps
        for steps, values in roots.items()
        if steps
        for found in postorder(values, operands=awaited)
    )


def computed_in(affines: Iterable[Affine]) -> tuple[Value, ...]:
    atoms = (atom for affine in affines for part in affine.parts() for atom in part.terms)
    return tuple(atom.value for atom in atoms if isinstance(atom, Computed))


def postorder(
    roots: Iterable[Value],
    enter: Callable[[Value], bool] = lambda _: True,
    operands: Callable[[Value], Iterable[Value]] = attrgetter("operands"),
) -> Iterator[Value]:
    """Values after their operands, without recursion. It looks inside those that pass `enter`."""
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value not in seen:
                seen.add(value)
                stack.append((value, iter(operands(value) if enter(value) else ())))
                break
        else:
            done, _ = stack.pop()
            if done is not None:
                yield done
