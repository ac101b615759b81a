"""What it takes for a team's threads to get at each other's values. Each gives its waits."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxfuse.ir.affine import Affine, Axis, Position
from jaxfuse.ir.code_size import ACCESS_SIZE
from jaxfuse.ir.gpu import VECTOR_WORDS, WARP, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import axes_of, computed_in, extent_of, steps_in
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.mapping import Placement
from jaxfuse.planner.mapping.teams import Team, padded
from jaxfuse.planner.mapping.work import SECTOR_WORDS, Path, Tally, words_of
from jaxfuse.planner.rules.running import RUNNING, Running

Axes = frozenset[Axis]

_GRID_ROUNDS = 13  # of shuffles, for totals to meet in a warp, in a block and in a grid


class Exchanges:
    """`around` always holds the axes along which an exchange is repeated."""

    def __init__(self, tally: Tally, team: Team, gpu: Gpu) -> None:
        self.tally, self.work, self.team, self.gpu = tally, tally.work, team, gpu

    # ---- Totals ----

    def combines(self, terms: Placement, dtype: np.dtype, around: Axes) -> Path:
        """The threads that share the terms of a reduction add up their totals."""
        tally, work, sides = self.tally, self.work, [dealt.side for dealt in terms.dealt.values()]
        rounds = sum(int(math.log2(side.within.extent)) for side in sides)
        warps = math.prod(side.warps.extent for side in sides)
        kept, copies = extent_of(around.intersection(self.team.axes)), tally.copies(around)
        if warps > 1 and self.team.scope is Scope.GRID:
            return self._across_grid(dtype, around, kept)
        tally.add(around, 2 * rounds, 2 * rounds)
        work.shuffles += rounds * tally.points(around)
        if warps == 1:
            return Path(rounds, rounds)
        tally.add(around, 3 + 1.25 * warps, 2 + 1.25 * warps)
        work.shared_words += (1 + warps) * tally.points(around)
        work.published_bytes += _padded_bytes((copies * kept, warps), dtype)
        work.most_published_bytes += copies * (_padded_bytes((kept, warps), dtype) + WIDEST_ACCESS)
        return Path(rounds + math.log2(warps), rounds, barriers=1)

    def runs(self, running: Running, placement: Placement, around: Axes) -> Path:
        """A thread combines its own terms. In each cycle it gets the total of those before it."""
        tally, work, dtype = self.tally, self.work, running.accumulator
        cost, dealt = OPS[RUNNING[running.node.kind]].cost, placement.dealt.get(running.axis)
        if dealt is None:
            tally.add(around, cost, cost)
            return Path(cost * running.length)
        warps, rounds = dealt.side.warps.extent, math.log2(dealt.side.threads)
        kept, stretches = WARP // dealt.side.within.extent, ceil_div(placement.held, dealt.width)
        each = 2 * cost + ((3 + 2 * cost) * rounds + 8 * (warps > 1)) / dealt.width
        tally.add(around, each, each)
        serial = Path(cost * (dealt.width + rounds + dealt.slots / dealt.width))
        if warps > 1 and self.team.scope is Scope.GRID:
            twice = Axis(2 * stretches)  # for the prefix, and for the total
            return serial.then(
                self._across_grid(dtype, frozenset([*steps_in(around), twice]), kept)
            )
        work.shuffles += 2 * rounds * tally.points(around) / dealt.width
        if warps > 1:
            totals = 2 * stretches * (_padded_bytes((kept, warps), dtype) + WIDEST_ACCESS)
            work.published_bytes += totals
            work.most_published_bytes += totals
        return serial.then(Path(shuffles=rounds, barriers=warps > 1))

    def _across_grid(self, dtype: np.dtype, around: Axes, kept: int) -> Path:
        """`kept` is the number of totals in a warp."""
        tally, work, form = self.tally, self.work, self.team.form
        loads = ceil_div(form.blocks * kept, WARP)
        tally.add(around, 2 * _GRID_ROUNDS + 4 * loads, 2 * _GRID_ROUNDS + 3 * loads)
        work.shuffles += (_GRID_ROUNDS + loads) * tally.points(around)
        totals = tally.copies(around) * kept * WARP * dtype.itemsize  # of the largest block
        work.published_bytes += totals // 2
        work.most_published_bytes += totals
        return Path(_GRID_ROUNDS, _GRID_ROUNDS, barriers=1, crossings=1)

    # ---- Arrays ----

    def publishes(
        self, var: Var, placement: Placement, own: Position, foreign: list[Position], around: Axes
    ) -> Path:
        """The threads write their `own` elements, and read those of others."""
        if self.team.form.tiles:
            return self._in_tiles(var, placement, foreign, around)
        self._accesses(var, placement, (own, *foreign), around)
        if self.team.scope is Scope.GRID:
            return self._crosses(var, placement, foreign, around)
        work, whole = self.work, _padded_bytes(placement.own(var.shape), var.dtype)
        work.published_bytes += whole
        work.most_published_bytes += whole + WIDEST_ACCESS
        if self.team.is_blocked:
            threads = [dealt.side.threads for dealt in placement.dealt.values()]
            by_slot = _padded_bytes(threads, var.dtype) + WIDEST_ACCESS
            work.most_published_bytes += placement.held * by_slot
        return Path(barriers=1)

    def _accesses(
        self, var: Var, placement: Placement, positions: Iterable[Position], around: Axes
    ) -> None:
        """Of a stretch of neighbouring elements, only those at its ends are read by others."""
        stretches = (x.width for x in placement.dealt.values() if x.side.is_blocked)
        tally, ends = self.tally, 1 / max(stretches, default=1)
        for position in positions:
            share = 1 if computed_in(position) else ends
            axes, (*_, last) = axes_of(position) | around, placement.own(position)
            slots = (atom for atom, c in last.terms.items() if c == 1)
            is_wide = share == 1 and any(tally.is_static([Affine.of(atom)]) for atom in slots)
            instructions = 1 / VECTOR_WORDS if is_wide else share
            tally.add(axes, ACCESS_SIZE * instructions, instructions)
            self.work.shared_words += share * words_of(var) * tally.points(axes)

    def _crosses(
        self, var: Var, placement: Placement, foreign: Iterable[Position], around: Axes
    ) -> Path:
        """An array goes through the L2 cache. No block need read more than all of it."""
        tally, work, team = self.tally, self.work, self.team
        nbytes, read = math.prod(placement.own(var.shape)) * var.dtype.itemsize, 0
        for position in foreign:
            axes = axes_of(position)
            each = SECTOR_WORDS * WORD if computed_in(position) else var.dtype.itemsize
            read += extent_of(axes.intersection(team.axes)) * tally.points(axes - around) * each
            if nbytes > self.gpu.mirrored_bytes:
                work.cache_cycles += tally.points(axes | around)
        work.crossing_bytes += tally.points(around) * (
            nbytes + min(read, team.form.blocks * nbytes)
        )
        return Path(barriers=1, crossings=1)

    def _in_tiles(
        self, var: Var, placement: Placement, foreign: Iterable[Position], around: Axes
    ) -> Path:
        """A thread reads the border of its patch from its neighbours, and all else from afar."""
        tally, work, far, reads, reach = self.tally, self.work, list[Position](), 0.0, 0
        for position in foreign:
            found = {dealt: dealt.distance(position[d]) for d, dealt in placement.dealt.items()}
            near = {dealt: cells for dealt, cells in found.items() if cells is not None}
            if len(near) < len(found):
                tally.add(axes_of(position) | around, ACCESS_SIZE, 1)
                far.append(position)
                continue
            inside = math.prod(max(1 - cells / dealt.width, 0) for dealt, cells in near.items())
            reads += (1 - inside) * tally.copies(axes_of(position))
            reach = max([reach, *near.values()])
        written = min(math.ceil(reads), placement.held)
        tally.add(around, ACCESS_SIZE * (reads + written), reads + written)
        work.cache_cycles += (reads + written) * words_of(var) * tally.points(around) / 2
        work.near_words += written * words_of(var)
        work.most_near_words += placement.held * words_of(var)
        waits = self._crosses(var, placement, far, around) if far else Path(barriers=1)
        return waits.then(Path(reach=reach))


def _padded_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(padded(shape, dtype)) * dtype.itemsize
