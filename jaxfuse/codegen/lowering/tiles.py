"""A block's tile of a team, with the ghosts around it. `launch.halos` says what they are for."""

import math
from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import Builder
from jaxfuse.codegen.lowering.points import Home, Share
from jaxfuse.ir.affine import ZERO, Affine, Axis, flatten, unflatten
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div


class TileShare(Share):
    """The row is a ring along each axis, so ghosts past one end repeat the threads at the other."""

    def __init__(self, plain: Share, plan: Plan, builder: Builder) -> None:
        super().__init__(plain.spread, plain.thread, plain.block, plain.extent, plain.blocks)
        self.builder, self.row, self.tiles = builder, plan.row, plan.tiles
        self.shape = [tile.threads for tile in self.tiles]
        counts = [ceil_div(a.extent, tile.owned) for a, tile in zip(self.row, self.tiles)]
        # The threads that only fill up the last warp lie past the end of the first axis.
        self.local = [*map(self._named, unflatten(self.thread, self.shape))]
        corners = zip(unflatten(self.block, counts), self.tiles, self.local, strict=True)
        self.unwrapped = [n * tile.owned + at - tile.ghosts for n, tile, at in corners]
        pairs = zip(self.row, self.unwrapped, strict=True)
        self.coordinates = [{a: self._named(divmod(at, a.extent)[1]) for a, at in pairs}]
        self._neighbours: dict[Sequence[int], Affine] = {}

    def _named(self, index: Affine) -> Affine:
        if index.is_constant:
            return index
        return self.builder.symbol_at_start(s.IndexOf((), index), index.hi)

    def enter(self, chunk: Affine, shift: Affine = ZERO) -> None:
        """A thread has its one point from the start."""

    def inside(self, slot: int) -> list[Affine]:
        return []

    def writes(self, slot: int, axes: frozenset[Axis], home: Home | None = None) -> list[Affine]:
        (coordinates,) = self.coordinates
        gaps = (coordinates[a] - (home or {}).get(a, 0) for a in self.row if a not in axes)
        return [*self.within(0), *(check for gap in gaps for check in (gap, -gap))]

    def within(self, margins: int) -> list[Affine]:
        """Checks for the owned threads (0), those and their ghosts (1), or the inner ones (-1)."""
        checks = []
        for axis, tile, local, at in zip(self.row, self.tiles, self.local, self.unwrapped):
            margin, own = margins * tile.ghosts, local - tile.ghosts
            checks += [own + margin, tile.owned - 1 + margin - own, axis.hi + margin - at]
        return checks

    def neighbour(self, shift: Sequence[int]) -> Affine:
        """Its number in the block. At the rim it is one from the other side, which does no harm."""
        if shift not in self._neighbours:
            moved = zip(self.local, shift, self.shape, strict=True)
            at = [divmod(local + distance, threads)[1] for local, distance, threads in moved]
            self._neighbours[shift] = self._named(flatten(at, self.shape))
        return self._neighbours[shift]

    @property
    def number(self) -> Affine:
        """Of the point that a thread runs, among all of the row."""
        return flatten([*self.coordinates[0].values()], [axis.extent for axis in self.row])

    @property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.row)
