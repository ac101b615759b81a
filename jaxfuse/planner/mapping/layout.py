"""Chooses a loop's lanes, and a thread's coordinate along each dimension of the state."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from jaxfuse.ir.affine import Affine, Axis, Step, along
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension, Role
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.mapping.mapping import Coordinates, time_of

_UNBOUNDED = (1 << 31) - 1  # steps, of a while loop


class LaneChoice(Enum):
    """Which batch dimensions of the widest array become lanes. A map's steps always do."""

    ALL = auto()  # they share out a large state, though threads may compute some of it again
    FRUGAL = auto()  # less those along which they would
    STATE_ONLY = auto()  # and less those that only the `ys` have
    NONE = auto()


class Layout:
    """A dimension gets a lane or a step for its `coordinate`, or else is left to the team."""

    def __init__(self, loop: LoopNode, facts: Facts, choice: LaneChoice) -> None:
        self.loop, self.facts = loop, facts
        self.steps: dict[Var, Axis] = {}
        step = (Axis if loop.is_map else Step)(loop.control.length or _UNBOUNDED)
        self._number_steps(loop, step)
        ys = [y.whole for y in loop.ys]
        # A dimension of `ys` that no state flows along is a class by itself.
        self.dimensions = {
            var: {
                d: facts.dimensions[var].get(d) or Dimension(n)
                for d, n in enumerate(var.shape)
                if n > 1
            }
            for var in (*(carry.current for carry in loop.all_carries()), *ys)
        }
        # A carry that no step reads is as much a result as the `ys` are.
        read = {var for each in loop.nest() for var in each.read}
        state = read.intersection(self.dimensions).union(ys)
        self.of_state = {d for var in state for d in facts.dimensions[var].values()}
        self.coordinate: dict[Dimension, Affine] = {}
        for y in ys if step.extent > 1 else ():
            self.coordinate[self.dimensions[y][0]] = time_of(loop, step)
        for found in self.of_state:
            if scan := found.time_of:
                self.coordinate[found] = time_of(scan, self.steps[scan.control.count])
        self.flags = {vote.output: vote.inputs[0] for vote in loop.operations() if is_vote(vote)}
        self.widest = self._widest(choice)
        self.lanes = (*([step] if loop.is_map else []), *self._lanes_along(self.widest))
        self.votes = {vote: self._own_terms(vote) for vote in self.flags}

    def _number_steps(self, loop: LoopNode, step: Axis) -> None:
        self.steps[loop.control.count] = step
        for inner in loop.inner_loops:
            parent = step if isinstance(step, Step) else None
            self._number_steps(inner, Step(inner.control.length or _UNBOUNDED, parent))

    # ---- Lanes ----

    def _widest(self, choice: LaneChoice) -> list[Dimension]:
        def is_worth_a_lane(found: Dimension) -> bool:
            is_long = found.extent > limits.FEW_VALUES
            return found in self.of_state or (is_long and choice is not LaneChoice.STATE_ONLY)

        if choice is LaneChoice.NONE:
            return []
        arrays = ([*filter(is_worth_a_lane, self._free(var))] for var in self.dimensions)
        widest = max(arrays, key=_extent, default=[])
        return [d for d in widest if choice is LaneChoice.ALL or not self._only_repeats(d, widest)]

    def _lanes_along(self, widest: Sequence[Dimension]) -> tuple[Axis, ...]:
        """The batch dimensions of other arrays join them where they can."""
        axes = tuple(Axis(found.extent) for found in widest)
        self.coordinate |= zip(widest, map(along, axes), strict=True)
        # Two dimensions of one array on one lane would leave the threads only its diagonal.
        voted = (self.facts.dimensions.get(flags, {}) for flags in self.flags.values())
        arrays = [*self.dimensions.values(), *voted]
        for found in dict.fromkeys(d for var in self.dimensions for d in self._free(var)):
            holders = (dims.values() for dims in arrays if found in dims.values())
            beside = {self.coordinate.get(other) for dims in holders for other in dims}
            matches = (along(axis) for axis in axes if axis.extent == found.extent)
            if match := next((match for match in matches if match not in beside), None):
                self.coordinate[found] = match
        return axes

    def _free(self, var: Var) -> list[Dimension]:
        dimensions = self.dimensions[var].values()
        return [d for d in dimensions if d.role is Role.BATCH and d not in self.coordinate]

    def _only_repeats(self, found: Dimension, lanes: Sequence[Dimension]) -> bool:
        """Whether each thread along a dimension would compute some lane's state all over again.

        With a state `[lanes]` and its 3 derivatives `[lanes, 3]`, three threads would each have it.
        """
        others = (set(self.dimensions[carry.current].values()) for carry in self.loop.carries)
        return any(found not in dims and not dims.isdisjoint(lanes) for dims in others)

    def repeats_its_largest_carry(self) -> bool:
        """Whether that has no lane, so that each thread would keep all of it.

        In an N-body gradient only the masses' total has a batch dimension, and the bodies do not.
        """
        carried = (self.dimensions[carry.current].values() for carry in self.loop.carries)
        largest = max(carried, key=_extent, default=())
        return bool(self.widest) and not any(found in self.coordinate for found in largest)

    # ---- Votes ----

    def _own_terms(self, vote: Var) -> Coordinates:
        """A thread's part of the flags in a vote."""
        flags = self.flags[vote]
        lanes, coordinates = [*map(along, self.lanes[self.loop.is_map :])], list[Affine | None]()
        for d, extent in enumerate(flags.shape):
            if found := self.facts.dimensions.get(flags, {}).get(d):
                coordinate = self.coordinate.get(found)
            else:  # no state flows along it, as in `i < lengths`
                may_match = vote in self.facts.divisible_votes and flags.shape.count(extent) == 1
                coordinate = self._common_to(extent) if may_match else None
            coordinates.append(coordinate if coordinate in lanes else None)
        return tuple(coordinates)

    def _common_to(self, extent: int) -> Affine | None:
        """The coordinate of all carried dimensions of an extent, if they have the same."""
        carried = (self.dimensions[carry.current].values() for carry in self.loop.all_carries())
        alike = (found for dims in carried for found in dims if found.extent == extent)
        coordinates = set(map(self.coordinate.get, alike))
        return coordinates.pop() if len(coordinates) == 1 else None


def _extent(dimensions: Iterable[Dimension]) -> int:
    return math.prod(found.extent for found in dimensions)
