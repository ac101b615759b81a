"""What plans are made of: scalar SSA over a domain of axes.

A value is a dtype and the set of axes that it varies over. That set is also its place in the
program: a value lives in the innermost loop whose `Step` it varies over, once per row if it varies
over no row axis, and so on. There are therefore no blocks to keep in step with the data flow, and
hoisting is not a pass. `order` says when memory is read and written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from jaxfuse.ir.affine import Affine, Atom, Axis, Position, Step, atoms_in, bounds_checks, flatten
from jaxfuse.ir.ops import Op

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
    """One that all threads of a team see, in shared memory if they have any. Lanes own it."""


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


class _Addressed:
    """An element of a buffer. Its position may lie outside, where some guard is negative."""

    buffer: Buffer
    position: Position

    @cached_property
    def offset(self) -> Affine:
        return flatten(self.position, self.buffer.shape)

    @cached_property
    def guards(self) -> tuple[Affine, ...]:
        return bounds_checks(self.position, self.buffer.shape)

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.offset, *self.guards)


@dataclass(frozen=True, eq=False, repr=False)
class Load(_Addressed, Value):
    """An element of a buffer, or zero outside its shape. That gives pad and concatenate."""

    buffer: Buffer
    position: Position
    after: Moment | None = None  # when it reads, if the plan writes the buffer

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*([self.after] if self.after else []), *computed_in(self.affines))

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
        last = self.arguments[-1]
        return self.op.cost_in(last.dtype, isinstance(last, Const))


@dataclass(frozen=True)
class Monoid:
    op: Op
    identity: Const


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Value):
    """`operand` combined over the row of its plan. In a team, over some axes of the row."""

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
class Prefix(Reduce):
    """`operand` combined over a team's threads before this one, or in `reverse` those after it."""

    reverse: bool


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
class Store(_Addressed):
    """Writes `value` at `position`, once for each point of `axes`, unless that is outside."""

    buffer: Buffer
    position: Position
    value: Value
    axes: frozenset[Axis]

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
    return tuple(atom.value for atom in atoms_in(affines) if isinstance(atom, Computed))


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
