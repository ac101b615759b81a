"""How a loop meets the GPU, as data: a team for each problem, and a place for each array.

The loop's batch axes are its *lanes*, and each lane is a problem for one *team* of threads. A step
is cut into *phases*, each of which computes one array over its own domain. What crosses a phase or
a step has a *storage class*. A small domain is unrolled, and a large one is an inner loop.
"""

import math
from collections import abc
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from jaxfuse.ir.affine import Affine, Axis, Position, along
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.values import extent_of
from jaxfuse.planner.analyse.axes import Dimension
from jaxfuse.planner.analyse.predicates import poll_of
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.teams import Cyclic, Side, Team
from jaxfuse.planner.refusal import Bound
from jaxfuse.planner.rules.reductions import Reduction

T = TypeVar("T")

Coordinate = Affine | Cyclic | None
"""What a thread has of a dimension: one index, its part of what the team deals out, or all."""

Coordinates = tuple[Coordinate, ...]
Classes = abc.Mapping[int, Dimension]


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
        return self.own_extents(self.shape)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(c.axes for c in self.coordinates if c))

    @property
    def dealt(self) -> dict[int, Cyclic]:
        return {d: c for d, c in enumerate(self.coordinates) if isinstance(c, Cyclic)}

    def of_one_step(self) -> "Placement":
        return Placement(self.storage, self.shape[1:], self.coordinates[1:])

    def own(self, items: Iterable[T]) -> tuple[T, ...]:
        """Those of the dimensions that belong to one problem."""
        pairs = zip(items, self.coordinates, strict=True)
        return tuple(x for x, c in pairs if not isinstance(c, Affine))

    def own_extents(self, sizes: Iterable[int]) -> tuple[int, ...]:
        """Those of a thread's part of a box, which spans all that is dealt out."""
        pairs = zip(sizes, self.coordinates, strict=True)
        return self.own(c.slots if isinstance(c, Cyclic) else size for size, c in pairs)

    def at(self, within: Iterable[Affine]) -> Position:
        """The position of one of a thread's elements."""
        slots = iter(within)
        return tuple(
            c.element(next(slots)) if isinstance(c, Cyclic) else c or next(slots)
            for c in self.coordinates
        )

    def within(self, position: Position) -> Position | None:
        """The inverse of `at`. None for an element of another thread."""
        pairs = zip(self.coordinates, position, strict=True)
        slots = self.own(c.own_slot(x) if isinstance(c, Cyclic) else x for c, x in pairs)
        found = tuple(slot for slot in slots if slot is not None)
        return found if len(found) == len(slots) and self.is_in_team(position) else None

    def is_in_team(self, position: Position) -> bool:
        pairs = zip(self.coordinates, position, strict=True)
        return all(c == asked for c, asked in pairs if isinstance(c, Affine))

    def dealt_out(self, team: Team, classes: Classes, taken: Collection[Side] = ()) -> "Placement":
        """The same problem's part of the array, shared among a team as suits its shape."""
        dims = self.own(range(len(self.shape)))
        dealt = team.deal({d: classes.get(d) or Dimension(self.shape[d]) for d in dims}, taken)
        coordinates = (dealt.get(d) if d in dims else c for d, c in enumerate(self.coordinates))
        return replace(self, coordinates=tuple(coordinates))


@dataclass(frozen=True)
class Mapping:
    team: Team
    lanes: tuple[Axis, ...]
    steps: abc.Mapping[Var, Axis]  # of each loop, by its count. Those of a map are lanes
    state: abc.Mapping[
        Var, Placement
    ]  # of the carries, by their current values, and of the outer `ys`
    longest_unrolled: float  # points of a domain, or terms of a reduction
    swept: abc.Mapping[Var, Classes] = field(default_factory=dict)  # by the results of reductions
    votes: abc.Mapping[Var, Coordinates] = field(
        default_factory=dict
    )  # of their terms, by their results
    phases: abc.Mapping[Var, Placement] = field(default_factory=dict)  # by their results
    published: frozenset[Var] = frozenset()  # the carries and phases that other threads read
    # For each sum that rounds, by its result: the axes that any read of it varies over.
    wanted_along: abc.Mapping[Var, frozenset[Axis]] = field(default_factory=dict)

    @property
    def row(self) -> tuple[Axis, ...]:
        return self.team.axes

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

    def of_terms(self, reduction: Reduction, varying: frozenset[Axis]) -> Placement:
        """Those of one result that a thread takes. In a vote they are of its own lanes alone.

        They are dealt out along the sides whose threads all want the same results: those with no
        axis among `varying`, nor in any other read. So `z[k]` has the bits that `z` has at `k`.
        """
        result, extents = reduction.node.output, reduction.extents
        whole = Placement(
            Storage.REGISTERS, extents, self.votes.get(result, (None,) * len(extents))
        )
        taken = self.team.sides_in(varying.union(self.wanted_along.get(result, ())))
        if taken and self.team.form.tiles:  # whose threads can only meet all together
            return whole
        return whole.dealt_out(self.team, self.swept.get(result, {}), taken)

    def is_unrolled(self, extents: Sequence[int]) -> bool:
        return math.prod(extents) <= self.longest_unrolled

    def may_overrun(self, loop: LoopNode) -> bool:
        """Whether a thread could take more lanes into its vote, and so share work among them."""
        poll = poll_of(loop)
        is_flat = len(self.steps) == 1 and self.longest_unrolled == math.inf
        if self.team.sides:
            return False
        in_registers = all(x.storage is Storage.REGISTERS for x in self.state.values())
        is_only_vote = poll is not None and set(self.votes) == {poll.reduction.output}
        return is_only_vote and is_flat and in_registers and not loop.has_traps

    def may_diverge(self, loop: LoopNode) -> bool:
        """Whether neighbouring lanes may have to leave some loop of the nest at different steps."""
        return any(each.control.stops_apart for each in loop.nest()) or self.decides_apart(loop)

    def decides_apart(self, loop: LoopNode) -> bool:
        """What follows from a vote or a trap differs between teams, even where it has no lanes."""
        return loop.has_traps or bool(self.votes and not self.may_overrun(loop))


@dataclass(frozen=True)
class OperandUse:
    """How a problem reads an array from outside its loop."""

    copies: int = 0  # places in the code
    reads: int = 0  # in the course of the loop, less those that wait in registers


@dataclass(frozen=True)
class Estimate:
    us: float  # infinite past a limit
    bound: Bound


@dataclass(frozen=True)
class TimeSplit:
    """The scan that a loop is one pass of."""

    steps: int
    chunk: int  # steps of each
    whole_us: float  # the estimate for it in one piece


@dataclass(frozen=True)
class Ranking:
    """Why a loop got its mapping."""

    chosen: Estimate
    other_teams: abc.Mapping[Scope, Estimate]  # the best of each kind
    xla_us: float
    split: TimeSplit | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MappedLoop(LoopNode):
    mapping: Mapping
    ranking: Ranking
    operand_uses: abc.Mapping[Var, OperandUse]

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
        spread = [c for c in placement.coordinates if c and c.axes]
        if placement.shape != var.shape or len({c.axes for c in spread}) < len(spread):
            yield "a placement does not fit its array"
        if not all(c.axes <= axes for c in spread):
            yield "an array is spread over an axis that the mapping lacks"
        if placement.storage is Storage.REGISTERS and not mapping.is_unrolled([placement.held]):
            yield "an inner loop would have to index registers"
    for each in loop.nest():
        if not all(carry.current in mapping.state for carry in each.carries):
            yield "a carry has no place"
        if mapping.of_predicate(each).dealt:
            yield "the threads of a team could leave a while loop apart"
