"""How a loop meets the GPU, as data: a team for each problem, and a place for each array.

The loop's batch axes are its *lanes*, and each lane is a problem for one *team* of threads. A step
is cut into *phases*, each of which computes one array over its own domain. What crosses a phase or
a step has a *storage class*. A small domain is unrolled, and a large one is an inner loop.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Mapping as Table
from dataclasses import dataclass, field
from typing import TypeVar

from jaxfuse.ir.affine import Affine, Axis, Position, along
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.plan import axes_of, extent_of
from jaxfuse.planner.analyse.predicates import poll_of
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.reductions import Reduction

T = TypeVar("T")

Coordinates = tuple[Affine | None, ...]
"""For each dimension of an array, the one index of it that a thread has. None: it has them all."""


@dataclass(frozen=True)
class Team:
    """The threads of one problem. They share out the points of `axis`, and combine reductions."""

    scope: Scope = Scope.THREAD
    threads: int = 1
    axis: Axis | None = None
    # The results of the reductions along `axis`, each with its place among their dimensions.
    reductions: Table[Var, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    storage: Storage
    shape: tuple[int, ...]
    coordinates: Coordinates
    updates: tuple[Node, ...] | None = None  # of a carry that is changed in place: its windows
    lender: Var | None = None  # the carry of the loop around it, whose memory it changes

    @property
    def held(self) -> int:
        return math.prod(self.extents)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a thread's part."""
        return self.own(self.shape)

    @property
    def axes(self) -> frozenset[Axis]:
        return axes_of(filter(None, self.coordinates))

    def of_one_step(self) -> "Placement":
        return Placement(self.storage, self.shape[1:], self.coordinates[1:])

    def own(self, items: Iterable[T]) -> tuple[T, ...]:
        """Those of the dimensions that a thread has whole."""
        return tuple(x for x, c in zip(items, self.coordinates, strict=True) if c is None)

    def at(self, within: Iterable[Affine]) -> Position:
        """The position of one of a thread's elements."""
        indices = iter(within)
        return tuple(c or next(indices) for c in self.coordinates)

    def within(self, position: Position) -> Position | None:
        """The inverse of `at`. None for an element of another thread."""
        pairs = list(zip(self.coordinates, position, strict=True))
        if any(own is not None and own != asked for own, asked in pairs):
            return None
        return tuple(asked for own, asked in pairs if own is None)


@dataclass(frozen=True)
class Mapping:
    team: Team
    lanes: tuple[Axis, ...]
    steps: Table[Var, Axis]  # of each loop, by its count. Those of a map are lanes
    state: Table[Var, Placement]  # of the carries, by their current values, and of the outer `ys`
    longest_unrolled: float  # points of a domain, or terms of a reduction
    votes: Table[Var, Coordinates] = field(default_factory=dict)  # of their terms, by their results
    phases: Table[Var, Placement] = field(default_factory=dict)  # by their results

    @property
    def row(self) -> tuple[Axis, ...]:
        return (self.team.axis,) if self.team.axis else ()

    @property
    def size(self) -> int:
        return extent_of((*self.lanes, *self.row))

    def step_of(self, loop: LoopNode) -> Axis:
        return self.steps[loop.control.count]

    def of_predicate(self, loop: LoopNode) -> Placement:
        """Under `vmap`, a while loop's predicate has the leading dimensions of all its carries."""
        shape = loop.control.predicate.shape if loop.control.predicate else ()
        coordinates = self.state[loop.carries[0].current].coordinates if shape else ()
        return Placement(Storage.REGISTERS, shape, coordinates[: len(shape)])

    def of_terms(self, reduction: Reduction) -> Placement:
        """Those that one thread takes: its share of the team's, or its own lanes in a vote."""
        result, extents = reduction.node.output, reduction.extents
        shared = {self.team.reductions.get(result): along(axis) for axis in self.row}
        coordinates = self.votes.get(result) or tuple(map(shared.get, range(len(extents))))
        return Placement(Storage.REGISTERS, extents, coordinates)

    def is_unrolled(self, extents: Sequence[int]) -> bool:
        return math.prod(extents) <= self.longest_unrolled

    def may_overrun(self, loop: LoopNode) -> bool:
        """Whether a thread could take more lanes into its vote, and so share work among them."""
        poll = poll_of(loop)
        is_flat = len(self.steps) == 1 and self.longest_unrolled == math.inf
        in_registers = all(x.storage is Storage.REGISTERS for x in self.state.values())
        is_only_vote = poll is not None and set(self.votes) == {poll.reduction.output}
        return is_only_vote and is_flat and in_registers and not loop.has_traps

    def may_diverge(self, loop: LoopNode) -> bool:
        """Whether neighbouring lanes may have to leave some loop of the nest at different steps."""
        stop_apart = any(each.control.stops_apart for each in loop.nest())
        return stop_apart or loop.has_traps or bool(self.votes and not self.may_overrun(loop))


@dataclass(frozen=True)
class OperandUse:
    """How a problem reads an array from outside its loop."""

    copies: int = 0  # places in the code
    reads: int = 0  # in the course of the loop, less those that wait in registers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MappedLoop(LoopNode):
    mapping: Mapping
    operand_uses: Table[Var, OperandUse]

    @property
    def trapped(self) -> Var | None:
        """With traps it has one more output, which says for each lane whether it came to one."""
        return self.outputs[-1] if len(self.outputs) > len(self.carries) + len(self.ys) else None


def time_of(loop: LoopNode, step: Axis) -> Affine:
    """Where along `xs` and `ys` a step is."""
    return step.extent - 1 - along(step) if loop.control.reverse else along(step)


def faults_in(loop: LoopNode, mapping: Mapping) -> Iterator[str]:
    """What the builder of plans could not make sense of."""
    axes = {*mapping.lanes, *mapping.row, *mapping.steps.values()}
    for var, placement in (*mapping.state.items(), *mapping.phases.items()):
        spread = [c for c in placement.coordinates if c is not None and not c.is_constant]
        if placement.shape != var.shape or len(set(spread)) < len(spread):
            yield "a placement does not fit its array"
        if not all(c.axes <= axes for c in spread):
            yield "an array is spread over an axis that the mapping lacks"
        if placement.storage is Storage.REGISTERS and not mapping.is_unrolled([placement.held]):
            yield "an inner loop would have to index registers"
    for each in loop.nest():
        if not all(carry.current in mapping.state for carry in each.carries):
            yield "a carry has no place"
        if each.control.predicate and mapping.team.threads > 1:
            yield "the threads of a team could leave a while loop apart"
