"""A team is an array of threads, and deals out at most one dimension of an array along each side.

Take `h @ w` with 64 x 4 of them. The result is dealt out along the major side. That leaves the
minor side free, so it takes the terms: each thread multiplies a quarter of a column, and four
neighbours add up their sums by shuffles.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from jaxfuse.ir.affine import ZERO, Affine, Axis, along, distance_around, flatten
from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WIDEST_ACCESS
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.powers import ceil_div, round_up
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension

SHORTEST_DEALT = 5  # a dimension such as the 3 coordinates of a point stays whole in each thread
_PARTIAL_SUMS, _PARTIAL_TERMS = 4, 12  # the most, and the fewest in each
_PADDING = 1.2  # times its slots that a thread may take, for wider accesses


@dataclass(frozen=True, eq=False)
class Side:
    """Its axes are the warps along it, if there are several, and the threads within one."""

    warps: Axis
    within: Axis
    widest: int = VECTOR_WORDS  # stretch of neighbouring elements that a thread gets
    is_blocked: bool = False  # its stretches are always that wide, as suits a stencil

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in (self.warps, self.within) if axis.extent > 1)

    @cached_property
    def threads(self) -> int:
        return extent_of(self.axes)

    @cached_property
    def index(self) -> Affine:
        return flatten([*map(along, self.axes)], [axis.extent for axis in self.axes])

    @property
    def span(self) -> int:
        """The elements of one cycle."""
        return self.threads * self.widest

    def dealt(self, extent: int) -> "Cyclic":
        width = self.widest if self.is_blocked else min(self.widest, stretch(extent, self.threads))
        return Cyclic(self, width, extent)


def stretch(extent: int, threads: int) -> int:
    """How many neighbouring elements a thread gets: up to 4, if few slots lie past the end."""
    slots, width = ceil_div(extent, threads), VECTOR_WORDS
    while round_up(slots, width) > _PADDING * slots:
        width //= 2
    return width


@dataclass(frozen=True)
class Cyclic:
    """A block-cyclic distribution: threads take turns to get `width` neighbouring elements.

    A thread's elements are its *slots*. The last ones may lie past the end. What is computed there
    is never stored, and reductions leave it out.
    """

    side: Side
    width: int
    extent: int

    @cached_property
    def slots(self) -> int:
        rounds, rest = divmod(self.extent, self.width * self.side.threads)
        return rounds * self.width + min(rest, self.width)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(self.side.axes)

    def element(self, slot: Affine) -> Affine:
        cycle, within = divmod(slot, self.width)
        return (cycle * self.side.threads + self.side.index) * self.width + within

    def locate(self, element: Affine) -> tuple[Affine, Affine]:
        """The thread that has an element, and its slot there."""
        group, within = divmod(element, self.width)
        cycle, thread = (
            (ZERO, group) if self.slots <= self.width else divmod(group, self.side.threads)
        )
        return thread, (cycle * self.width + within).recombined()

    def distance(self, element: Affine) -> int | None:
        """How far an element is from a thread's own, if that is the same for all of a stencil."""
        wraps = 1 if self.extent % self.width == 0 else self.width
        if element.is_constant:  # of a boundary, which only the threads beside it need
            return wraps
        own = self.side.index * self.width
        slots = (along(axis) for axis in element.axes - self.axes if axis.extent == self.width)
        gaps = (distance_around(own + slot, element, self.extent) for slot in (*slots, ZERO))
        found = next((abs(gap) for gap in gaps if gap is not None), None)
        return max(found, wraps) if found and abs(element.offset) > found else found

    def own_slot(self, element: Affine) -> Affine | None:
        return _own_slot(self, element) if self.side.axes[-1] in element.terms else None


@lru_cache(maxsize=1024)  # the arrays of a body are asked for at the same few places
def _own_slot(dealt: Cyclic, element: Affine) -> Affine | None:
    thread, slot = dealt.locate(element)
    return slot if thread == dealt.side.index else None


@dataclass(frozen=True, eq=False)
class Team:
    """The threads of one problem. With no sides it is one thread."""

    # The major one, and a minor one that lies within a warp. Tiles have up to three of any length.
    sides: tuple[Side, ...] = ()
    # The dimensions of a matrix in the state. They keep their sides wherever they occur, since to
    # deal a matrix out anew costs far more than to deal out the vectors around it.
    pinned: Mapping[Dimension, Side] = field(default_factory=dict)
    form: TeamForm = field(default_factory=TeamForm)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for side in self.sides for axis in side.axes)

    @property
    def threads(self) -> int:
        return extent_of(self.axes)

    @property
    def scope(self) -> Scope:
        return self.form.scope(self.threads)

    @property
    def is_blocked(self) -> bool:
        return any(side.is_blocked for side in self.sides)

    def sides_in(self, axes: Collection[Axis]) -> list[Side]:
        return [side for side in self.sides if any(axis in axes for axis in side.axes)]

    def deal(
        self, dims: Mapping[int, Dimension], taken: Collection[Side] = ()
    ) -> dict[int, Cyclic]:
        """Gives the sides that are not `taken` to the longest of some dimensions."""
        free, chosen = [side for side in self.sides if side not in taken], dict[int, Side]()
        for d, found in dims.items():
            if (side := self.pinned.get(found)) in free:
                chosen[d] = side
                free.remove(side)
        if self.form.tiles:
            left = {d: x.extent for d, x in dims.items() if d not in chosen}
            chosen |= _in_order(left, free)
            return {d: chosen[d].dealt(dims[d].extent) for d in sorted(chosen)}
        # Of two that are as long, the later goes to the last side, whose threads are neighbours.
        rest = [d for d in dims if d not in chosen and dims[d].extent >= SHORTEST_DEALT]
        rest.sort(key=lambda d: (-dims[d].extent, d if len(free) > 1 else -d))
        chosen.update(zip(rest, free, strict=False))
        return {d: side.dealt(dims[d].extent) for d, side in chosen.items()}


def _in_order(extents: Mapping[int, int], sides: Sequence[Side]) -> dict[int, Side]:
    """In tiles, a slice of a field goes as the field does: to the sides that are about as long."""

    def misfit(way: list[tuple[int, Side]]) -> tuple[int, float]:
        return -len(way), sum(abs(math.log(extents[d] / side.span)) for d, side in way)

    shortest = min([limits.FIELD_SIDE, *(side.span // 2 for side in sides)])
    long = [d for d, extent in extents.items() if extent >= max(shortest, 2)]
    ways = (
        list(zip(dims, some, strict=True))
        for count in range(len(sides) + 1)
        for dims in combinations(long, count)
        for some in reversed(list(combinations(sides, count)))
    )
    return dict(min(ways, key=misfit))


def partial_sums(terms: int) -> int:
    """How many a team's thread forms side by side. One chain would wait for each of its terms."""
    return max(min(terms // _PARTIAL_TERMS, _PARTIAL_SUMS), 1)


def padded(shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    """The shape of an array in shared memory.

    Each stride is an odd number of wide accesses, so that a column is in many banks.
    """
    width = WIDEST_ACCESS // dtype.itemsize
    first, *others = *shape[:-1], ceil_div(shape[-1], width)
    *rows, accesses = first, *(extent | 1 for extent in others)
    return (*rows, accesses * width)


def axes_of_sides(major: int, minor: int) -> tuple[tuple[Axis, Axis], tuple[Axis, Axis]]:
    """The axes of both sides. All within a warp have extents that are powers of two."""
    within = math.gcd(major, WARP // minor)
    return (Axis(major // within), Axis(within)), (Axis(1), Axis(minor))
