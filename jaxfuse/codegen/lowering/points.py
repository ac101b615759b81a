"""The points that one thread owns, and their coordinates in terms of its own number.

A *check* is an index that must be at least zero, as `n - 1 - i` is for `i < n`.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxfuse.codegen.lowering.builder import Builder
from jaxfuse.codegen.statements import Symbol
from jaxfuse.ir.affine import ZERO, Affine, Axis, Division, Position, unflatten
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import extent_of
from jaxfuse.launch.schedule import Schedule, Spread

LARGEST_INDEX = (1 << 31) - 1
SHORT_EXTENT = 1024  # points, so that one warp with padding is a noticeable share of them

Home = Mapping[Axis, int]
"""In tiles, the thread that stores what varies over fewer axes, such as the probe `u[100]`."""


class Point(NamedTuple):
    """Which of the thread's lanes, of its points in the row, and of an iteration's steps."""

    lane: int = 0
    row: int = 0
    step: int = 0


@dataclass
class Share:
    """A thread's share of a spread. `enter` gives it coordinates, for one chunk at a time."""

    spread: Spread
    thread: Affine
    block: Affine
    extent: Affine  # a symbol where plans of different sizes share the code
    blocks: Affine
    interleaved: bool = False  # blocks take turns group by group, so only end groups need guards
    flat: list[Affine] = field(default_factory=list)
    coordinates: list[dict[Axis, Affine]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.axes = self.spread.axes
        self.slots = range(self.spread.points)
        self.repeats = self.spread.repeats

    def enter(self, chunk: Affine, shift: Affine = ZERO) -> None:
        spread, size = self.spread, math.prod(self.spread.patch)
        self.flat, self.coordinates = [], []
        for group in range(spread.unroll):
            if self.interleaved:
                number = chunk + group * spread.blocks
            else:
                number = chunk * spread.unroll + group
            first = (number * spread.threads + self.thread) * size - shift
            self.flat += [first + k for k in range(size)]
        for flat in self.flat:
            # All accesses see a run's axes only in one sum, so the innermost can stand for it.
            coordinates = dict.fromkeys(self.axes, ZERO)
            innermost = (run[-1] for run in spread.runs)
            coordinates.update(zip(innermost, self._along_runs(flat), strict=True))
            self.coordinates.append(coordinates)

    def _along_runs(self, flat: Affine) -> Position:
        extents, patch = [extent_of(run) for run in self.spread.runs], self.spread.patch
        if not self.spread.outer:
            return unflatten(flat, extents)
        number, within = divmod(flat, math.prod(patch))
        corner = unflatten(number, [n // side for n, side in zip(extents, patch, strict=True)])
        parts = zip(corner, patch, unflatten(within, patch), strict=True)
        return tuple(start * side + offset for start, side, offset in parts)

    @property
    def is_often_padding(self) -> bool:
        """Whether many warps have points past the end, and not just a last one of many."""
        return self.extent.is_constant and 0 < self.spread.extent <= SHORT_EXTENT

    def inside(self, slot: int) -> list[Affine]:
        """Two checks that a point exists: it is neither before the start nor past the end."""
        return [self.flat[slot], self.extent - 1 - self.flat[slot]]

    def writes(self, slot: int, axes: frozenset[Axis], home: Home | None = None) -> list[Affine]:
        """The checks that pick the one point which stores a value that varies over `axes`."""
        if not axes & self.axes:
            return [-self.thread, -self.block]
        absent = [run[-1] for run in self.spread.runs if not axes.intersection(run)]
        return [*self.inside(slot), *(-self.coordinates[slot][axis] for axis in absent)]

    def chunks(self, builder: Builder, pipelined: bool = False) -> AbstractContextManager[Affine]:
        """The loop over the chunks that this block takes."""
        if self.extent.is_constant:
            scale, stop, last = 1, Affine(self.spread.chunks), self.spread.chunks - 1
        else:
            scale, stop = self.spread.points * self.spread.threads, self.extent
            last = LARGEST_INDEX // scale
        counter = Symbol(builder.index_type, "chunk", last)
        return builder.loop(
            counter, self.block, stop, self.blocks, scale=scale, pipelined=pipelined
        )


def resizable(plan: Plan, schedule: Schedule) -> Spread | None:
    """The one flat spread of a schedule, whose size the code can take as a parameter."""
    divisions = [a for affine in plan.affines for a in affine.terms if isinstance(a, Division)]
    if any(min(division.operand.terms.values()) < 0 for division in divisions):
        return None  # keeping what is divided above zero takes a bound on the size
    real = [spread for spread in (schedule.lanes, schedule.row) if spread.runs]
    plain = len(real) == 1 and len(real[0].runs) == 1 and schedule.index_bits == 32
    return real[0] if plain and real[0].blocks == schedule.blocks else None


def shares_of(schedule: Schedule, builder: Builder, resized: Spread | None) -> tuple[Share, Share]:
    """The shares of lanes and row. The code has `block`, and with `resized` `blocks` and `size`."""
    lanes, row = schedule.lanes, schedule.row
    thread = builder.symbol(
        builder.given("threadIdx.x", schedule.threads - 1), schedule.threads - 1
    )
    if schedule.lanes_adjacent:
        row_thread, lane_thread = divmod(thread, lanes.threads)
    elif schedule.paired:
        pairs, second = divmod(thread, 2)
        pair, row_thread = divmod(pairs, row.threads)
        lane_thread = pair * 2 + second
    else:
        lane_thread, row_thread = divmod(thread, row.threads)
    block = Affine.of(builder.given("block", LARGEST_INDEX if resized else schedule.blocks - 1))
    if resized:
        lane_block, row_block = (block, ZERO) if resized is lanes else (ZERO, block)
    elif schedule.lanes_adjacent:
        row_block, lane_block = divmod(block, lanes.blocks)
    else:
        lane_block, row_block = divmod(block, row.blocks)

    def share(spread: Spread, thread: Affine, block: Affine) -> Share:
        if spread is not resized:
            interleaved = spread is row and schedule.cluster > 1 and not spread.repeats
            return Share(
                spread, thread, block, Affine(spread.extent), Affine(spread.blocks), interleaved
            )
        size = Affine.of(builder.given("size", LARGEST_INDEX))
        blocks = Affine.of(builder.given("blocks", LARGEST_INDEX))
        return Share(spread, thread, block, size * size_unit(spread), blocks)

    return share(lanes, lane_thread, lane_block), share(row, row_thread, row_block)


def size_unit(spread: Spread) -> int:
    """`size` counts whole groups where it can, so that a group needs only one guard."""
    return 1 if spread.extent % spread.width else spread.width
