"""How a plan meets the hardware. Plain data, so that a test can force any legal schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxfuse.ir.affine import Axis, Step
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import extent_of

Run = tuple[Axis, ...]
"""Neighbouring axes that every access walks as one."""


@dataclass(frozen=True)
class Spread:
    """Deals out the points of some axes, counted row-major, in chunks: one to a block at a time.

    In a chunk a thread owns `unroll` groups of `width` consecutive points, and neighbouring threads
    own neighbouring groups. With fewer blocks than chunks, each block loops over several.

    With `outer`, a group is a patch that reaches so far along the outer runs too. Patches are then
    counted row-major, and each of their sides must divide its run.
    """

    runs: tuple[Run, ...] = ()
    width: int = 1
    unroll: int = 1
    threads: int = 1
    blocks: int = 1
    realigned: bool = False  # a row's groups start where memory is aligned, before the row does
    outer: tuple[int, ...] = ()  # a patch's sides along all runs but the last; none if all are 1

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for run in self.runs for axis in run)

    @property
    def extent(self) -> int:
        return extent_of(self.axes)

    @property
    def patch(self) -> tuple[int, ...]:
        """The extent of a group along each run."""
        return (*(self.outer or [1] * (len(self.runs) - 1)), self.width)

    def with_patch(self, sides: Sequence[int]) -> "Spread":
        *outer, width = sides
        return replace(self, width=width, outer=tuple(outer) if math.prod(outer) > 1 else ())

    @property
    def points(self) -> int:
        """How many a thread owns at a time."""
        return math.prod(self.patch) * self.unroll

    @property
    def chunks(self) -> int:
        slack = self.width - 1 if self.realigned else 0
        return ceil_div(self.extent + slack, self.points * self.threads)

    @property
    def repeats(self) -> bool:
        return self.chunks > self.blocks

    @property
    def padded(self) -> int:
        """The extent, with the points past its end that threads own but do not use."""
        return max(self.chunks, self.blocks) * self.points * self.threads

    def describe(self) -> str:
        extents = " x ".join(str(extent_of(run)) for run in self.runs) or "1"
        group = f"({' x '.join(map(str, self.patch))})" if self.outer else self.width
        owned = f"{self.unroll} x {group} points" + (" at a time" if self.repeats else "")
        return f"{extents} over {self.blocks} x {self.threads} threads, {owned}"


@dataclass(frozen=True)
class Schedule:
    """`row` spreads the plan's row. A plan with none may put lanes there, which makes tiles."""

    lanes: Spread
    row: Spread = Spread()
    lanes_adjacent: bool = False  # neighbouring threads take neighbouring lanes, not row points
    # Two teams of a warp take turns thread by thread. Shared memory serves a wide load twice as
    # fast if neighbouring threads ask for the same address, as they then do for a stashed weight.
    paired: bool = False
    cluster: int = 1  # blocks that share a row
    steps: int = 1  # of an innermost loop, in one unrolled iteration
    unrolled: frozenset[Step] = frozenset()  # the inner loops that are unrolled wholly
    pipelined: bool = False  # load the next chunk of lanes before computing this one
    loads_ahead: bool = True  # and likewise the next iteration of a loop
    prefetch_iterations: int = 0  # how far ahead a loop asks the L2 cache for its loads
    prefetch_blocks: int = 0  # how far ahead a block asks it for the row of a later block
    branches: int = 0  # the fewest instructions of a point that a branch may skip; 0: no branches
    staged: bool = False  # a warp gathers its threads' records in shared memory before storing them
    scratch: tuple[int, ...] = ()  # the local buffers, by number, that are in global memory
    stashed: tuple[int, ...] = ()  # the weights in shared memory, by number among the values
    mirrored: tuple[int, ...] = ()  # a grid's shared buffers, by number, that each block copies
    backward: bool = False  # the first block takes the last chunk
    starts_early: bool = True  # it may be launched while the kernel before it is still ending
    index_bits: int = 32
    resident_blocks: int = 0  # on a multiprocessor, which registers must leave room for

    @property
    def threads(self) -> int:
        return self.lanes.threads * self.row.threads

    @property
    def blocks(self) -> int:
        return self.lanes.blocks * self.row.blocks

    def describe(self) -> str:
        phrases = [f"lanes {self.lanes.describe()}"]
        phrases += [f"row {self.row.describe()}"] * bool(self.row.runs)
        phrases += [f"{self.steps} steps unrolled"] * (self.steps > 1)
        phrases += [f"{len(self.unrolled)} inner loops unrolled"] * bool(self.unrolled)
        phrases += ["branches"] * bool(self.branches) + ["staged stores"] * self.staged
        phrases += ["backward"] * self.backward
        phrases += [f"{len(self.stashed)} weights of each thread stashed"] * bool(self.stashed)
        phrases += ["global scratch"] * bool(self.scratch)
        return "; ".join([*phrases, f"{self.index_bits}-bit indices"])


def converged_threads(plan: Plan, schedule: Schedule) -> int:
    """How many neighbours in a warp take the same way through the loops."""
    return min(schedule.row.threads, WARP) if plan.teams_part else WARP
