"""Lists the mappings of a loop: for each team that could run it, unrolled and with inner loops."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from jaxfuse.ir.affine import ZERO, Affine, Axis, Step, along
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension, Role
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.slices import Slices
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.mapping.mapping import Coordinates, Mapping, Placement, time_of
from jaxfuse.planner.mapping.team_sizes import teams_for
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.rules.indexing import batch_dims, scattered_places, window_sizes
from jaxfuse.planner.rules.reductions import Reduction, terms_of

FEW = 16  # elements that a thread keeps in registers without a second thought
UNBOUNDED = (1 << 31) - 1


def candidates(
    loop: LoopNode, facts: Facts, gpu: Gpu, teams: Sequence[Team] = ()
) -> Iterator[Mapping]:
    """One thread comes first. Each is a proposal, which `phases` works out and checks."""
    swept = {
        node.output: {n: found for n, found in enumerate(facts.swept_by(Reduction(node))) if found}
        for node in loop.operations()
        if terms_of(node)
    }
    for layout in _layouts(loop, facts):
        extents = [axis.extent for axis in layout.lanes]
        for team in teams or (Team(), *teams_for(loop, facts, layout.coordinate, extents, gpu)):
            for longest in (math.inf, layout.shortest_unrolled(team)):
                state = layout.placements(team, longest)
                yield Mapping(team, layout.lanes, layout.steps, state, longest, swept, layout.votes)


def _layouts(loop: LoopNode, facts: Facts) -> Iterator["_Layout"]:
    """More lanes can share out a large state, at the price of each computing some of it again."""
    yield (frugal := _Layout(loop, facts, may_repeat=False))
    if frugal.carried_values() > 2 * FEW:
        if not frugal.of_state.issuperset(frugal.widest):
            yield _Layout(loop, facts, may_repeat=False, by_state=True)
        wide = _Layout(loop, facts, may_repeat=True)
        if extent_of(wide.lanes) > extent_of(frugal.lanes):
            yield wide
        if frugal.repeats_its_largest_carry():
            yield _Layout(loop, facts, may_repeat=False, has_lanes=False)


def _state_of(loop: LoopNode) -> list[Var]:
    carried = (carry.current for each in loop.nest() for carry in each.carries)
    return [*carried, *(y.whole for y in loop.ys)]


class _Layout:
    """Gives each dimension of the state a coordinate, or leaves it to the team."""

    def __init__(
        self,
        loop: LoopNode,
        facts: Facts,
        may_repeat: bool,
        by_state: bool = False,
        has_lanes: bool = True,
    ) -> None:
        self.loop, self.facts = loop, facts
        self.steps: dict[Var, Axis] = {}
        self._number_steps(loop, (Axis if loop.is_map else Step)(loop.control.length or UNBOUNDED))
        # A dimension of `ys` that no state flows along is a class by itself.
        self.dimensions = {
            var: {
                d: facts.dimensions[var].get(d) or Dimension(n)
                for d, n in enumerate(var.shape)
                if n > 1
            }
            for var in _state_of(loop)
        }
        # A carry that no step reads is as much a result as the `ys` are.
        read = {var for each in loop.nest() for var in each.read}
        state = read.intersection(self.dimensions).union(y.whole for y in loop.ys)
        self.of_state = {d for var in state for d in facts.dimensions[var].values()}
        self.coordinate: dict[Dimension, Affine] = {}
        step = self.steps[loop.control.count]
        for y in loop.ys if step.extent > 1 else ():
            self.coordinate[self.dimensions[y.whole][0]] = time_of(loop, step)
        for found in self.of_state:
            if scan := found.time_of:
                self.coordinate[found] = time_of(scan, self.steps[scan.control.count])
        self.flags = {vote.output: vote.inputs[0] for vote in loop.operations() if is_vote(vote)}
        self.widest = self._widest(may_repeat, by_state) if has_lanes else []
        self.lanes = (*([step] if loop.is_map else []), *self._lanes_along(self.widest))
        self.votes = {vote: self._own_terms(vote) for vote in self.flags}

    def _number_steps(self, loop: LoopNode, step: Axis) -> None:
        self.steps[loop.control.count] = step
        for inner in (node for node in loop.body if isinstance(node, LoopNode)):
            parent = step if isinstance(step, Step) else None
            self._number_steps(inner, Step(inner.control.length or UNBOUNDED, parent))

    # ---- Lanes ----

    def _widest(self, may_repeat: bool, by_state: bool) -> list[Dimension]:
        """The batch dimensions of the widest array. `by_state` leaves out those of `ys` alone."""

        def worth_a_lane(var: Var) -> list[Dimension]:
            free = self._free(var)
            return [d for d in free if d in self.of_state or (d.extent > FEW and not by_state)]

        widest = max(map(worth_a_lane, self.dimensions), key=_extent, default=[])
        return [d for d in widest if may_repeat or not self._only_repeats(d, widest)]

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
        """As where the lanes are those of the masses' gradient, beside the state of all bodies."""
        carried = (self.dimensions[carry.current].values() for carry in self.loop.carries)
        largest = max(carried, key=_extent, default=())
        return bool(self.widest) and not any(found in self.coordinate for found in largest)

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
        carries = (carry for loop in self.loop.nest() for carry in loop.carries)
        alike = (
            d for c in carries for d in self.dimensions[c.current].values() if d.extent == extent
        )
        coordinates = set(map(self.coordinate.get, alike))
        return coordinates.pop() if len(coordinates) == 1 else None

    # ---- Storage classes ----

    def placements(self, team: Team, longest_unrolled: float) -> dict[Var, Placement]:
        placed = {y.whole: self._placed(y.whole, Storage.GLOBAL, team) for y in self.loop.ys}
        for loop in self.loop.nest():
            for carry in (carry for carry in loop.carries if carry.current not in placed):
                placement = self._of_carry(loop, carry, team, longest_unrolled)
                placed |= self._with_borrowers(carry, placement)
        return placed

    def shortest_unrolled(self, team: Team) -> int:
        """The least that a mapping can unroll. A team publishes its state from registers."""
        if not team.sides:
            return limits.SHORT_DOMAIN
        state = self.placements(team, math.inf).values()
        return max([limits.TEAM_DOMAIN, *(x.held for x in state if x.storage is Storage.REGISTERS)])

    def _with_borrowers(self, carry: Carried, placement: Placement) -> dict[Var, Placement]:
        placed = {carry.current: placement}
        if placement.updates is not None:
            for inner, slices in self.facts.slices[carry].borrowers.items():
                lent = replace(placement, updates=slices.updates, lender=carry.current)
                placed |= self._with_borrowers(inner, lent)
        return placed

    def carried_values(self) -> int:
        carries = (carry for loop in self.loop.nest() for carry in loop.carries)
        return sum(self._placed(carry.current, Storage.REGISTERS, Team()).held for carry in carries)

    def _placed(
        self, var: Var, storage: Storage, team: Team, whole: Collection[int] = ()
    ) -> Placement:
        """The dimensions in `whole` are not dealt out."""
        dims = self.dimensions[var]
        free = {d: x for d, x in dims.items() if x not in self.coordinate and d not in whole}
        dealt = team.deal(free)
        coordinates: Coordinates = tuple(
            dealt.get(d) or self.coordinate.get(dims[d]) if d in dims else ZERO
            for d in range(len(var.shape))
        )
        return Placement(storage, var.shape, coordinates)

    def _of_carry(
        self, loop: LoopNode, carry: Carried, team: Team, longest_unrolled: float
    ) -> Placement:
        # A team leaves a while loop together, so each thread needs all of its predicate.
        stopping = range(_predicate_rank(loop))
        slices = self.facts.slices.get(carry)
        sliced = _sliced_dims(slices) if slices else ()
        whole = self._placed(carry.current, Storage.REGISTERS, team, {*stopping, *sliced})
        if not slices or not _pays_in_place(whole, slices) or not _can_lend(loop, whole, slices):
            own = range(len(loop.control.predicate.shape) if loop.control.predicate else 0)
            whole = self._placed(carry.current, Storage.REGISTERS, team, own)
            is_short = whole.held <= longest_unrolled
            return whole if is_short else replace(whole, storage=Storage.LOCAL)
        # Lanes that share an array cannot wait for each other, so to read it each needs a copy.
        is_private = all(along(axis) in whole.coordinates for axis in self.lanes)
        may_share = not slices.is_read_back and not slices.borrowers and not self.votes
        in_result = loop is self.loop and carry.is_used and (is_private or may_share)
        return replace(
            whole, storage=Storage.GLOBAL if in_result else Storage.LOCAL, updates=slices.updates
        )


def _pays_in_place(whole: Placement, slices: Slices) -> bool:
    """Whether a step writes a small part of a large array, at one place for all its lanes."""
    updates = slices.all_updates
    written = sum(
        scattered_places(u) * math.prod(whole.own_extents(window_sizes(u))) for u in updates
    )
    own = whole.own(range(len(whole.shape)))
    is_batched = any(d in own for u in updates for d in batch_dims(u))
    return whole.held > max(FEW, 2 * written) and not is_batched


def _can_lend(loop: LoopNode, whole: Placement, slices: Slices) -> bool:
    """Not if a thread runs a step for some of its lanes only: a borrower would write to all."""
    return not slices.borrowers or None not in whole.coordinates[: _predicate_rank(loop)]


def _predicate_rank(nest: LoopNode) -> int:
    predicates = filter(None, (each.control.predicate for each in nest.nest()))
    return max((len(predicate.shape) for predicate in predicates), default=0)


def _sliced_dims(slices: Slices) -> set[int]:
    """Those along which some update writes only a part."""
    boxes = (zip(window_sizes(u), u.output.shape, strict=True) for u in slices.all_updates)
    return {d for box in boxes for d, (size, extent) in enumerate(box) if size < extent}


def _extent(dimensions: Iterable[Dimension]) -> int:
    return math.prod(found.extent for found in dimensions)
