"""What a mapping makes one thread do, counted from generic positions."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from collections.abc import Mapping as Table
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxfuse.ir.affine import ZERO, Affine, Axis, Position, Step
from jaxfuse.ir.code_size import ACCESS_SIZE, value_size
from jaxfuse.ir.dtypes import F64
from jaxfuse.ir.gpu import H100, VECTOR_WORDS, WARP, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.powers import ceil_div, power_below
from jaxfuse.ir.values import (
    WHILE_STEPS,
    Apply,
    Const,
    Index,
    Value,
    axes_of,
    computed_in,
    extent_of,
    postorder,
)
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var, producers
from jaxfuse.planner.mapping.mapping import Mapping, OperandUse, Placement
from jaxfuse.planner.mapping.teams import padded
from jaxfuse.planner.rules import RULES, family_of
from jaxfuse.planner.rules.running import RUNNING, Running

INNER_WHILE_STEPS = 4
_PICK = 2  # instructions for each register that a computed index could mean
_LITERAL_NODES = 8
_GRID_ROUNDS = 13  # of shuffles, over the three levels
_SECTOR_WORDS, _LINE_WORDS = 8, 32


class Path(NamedTuple):
    """What waits for each other, one after the other. No number of threads makes it shorter."""

    instructions: float = 0
    shuffles: float = 0
    barriers: float = 0
    misses: float = 0  # loads from device memory, at places that the step itself has computed
    crossings: float = 0  # exchanges between the blocks of a grid
    reach: float = 0  # cells across which a tile's threads have read each other

    def then(self, other: "Path", times: float = 1) -> "Path":
        return Path(*(a + times * b for a, b in zip(self, other, strict=True)))

    @property
    def length(self) -> float:
        """It only has to tell which of two is longer, so any GPU will do."""
        return self.us(H100, Scope.BLOCK)

    def us(self, gpu: Gpu, team: Scope) -> float:
        wider = gpu.cluster_barrier_us if team is Scope.CLUSTER else gpu.block_barrier_us
        barrier = gpu.warp_barrier_us if team is Scope.WARP else wider
        waits = self.shuffles * gpu.shuffle_us + self.barriers * barrier
        waits += self.crossings * gpu.grid_exchange_us
        return self.instructions * gpu.dependent_us + waits + self.misses * gpu.lookup_us


@dataclass
class ThreadWork:
    """All counts but the sizes are over the whole run of the loop."""

    code_size: int = 0
    instructions: float = 0
    shared: float = 0  # those of them that are the same in all lanes
    accesses: float = 0  # of local memory, or within inner loops
    scattered: float = 0  # those for which each thread of a warp has a cache line of its own
    streamed: float = 0  # loads of operands, outside inner loops, that change with the step
    local_traffic: float = 0  # bytes
    shuffles: float = 0
    shared_words: float = 0  # that are written to shared memory or read from it
    crossing_bytes: float = 0  # that its team writes to the L2 cache, or reads there
    near_words: int = 0  # of its patch, that it publishes in a tile
    most_near_words: int = 0
    cache_cycles: float = 0  # for which the accesses of its whole warp keep the L1 cache busy
    strided_lines: float = (
        0  # that the warp's `xs` and `ys` touch on top, for not lying side by side
    )
    wasted_words: float = 0  # the unused rest of each sector that its warp stores to
    doubles: float = 0  # instructions on float64
    path: Path = field(default_factory=Path)  # the critical one
    # The words that are kept in registers from step to step, by how many steps they last.
    registers: Counter[int] = field(default_factory=Counter)
    invariant_words: int = 0  # those of them that no step changes
    common_words: int = 0  # and those of these that all problems have alike
    phase_words: int = 0  # of the largest array that waits in registers within a step
    local_bytes: int = 0
    published_bytes: int = 0  # of its team, if each array is there once
    most_published_bytes: int = 0  # however the arrays are published and padded
    steps: int = 0  # of the loop that runs the most
    operands: dict[Var, OperandUse] = field(default_factory=dict)


class Tally:
    """`around` has the axes of the steps around each array of a body."""

    def __init__(
        self, loop: LoopNode, mapping: Mapping, around: Table[Var, frozenset[Axis]]
    ) -> None:
        self._around = around
        self._lanes, self._team = frozenset(mapping.lanes), mapping.team
        self._threads = self._lanes.union(mapping.row)
        self._in_warp = _in_warp(mapping)
        self._steps = frozenset(mapping.steps.values())
        self._expected = {mapping.step_of(each): steps for each, steps in expected_steps(loop)}
        self._computed: list[Value] = []
        self._work = ThreadWork(steps=max(self.points(step.axes) for step in self._steps))

    def points(self, axes: Iterable[Axis]) -> int:
        """How many a thread goes through, of those that are not other threads'."""
        own = (axis for axis in axes if axis not in self._threads)
        return math.prod(self._expected.get(axis, axis.extent) for axis in own)

    def _copies(self, axes: frozenset[Axis]) -> int:
        return self.points(axis for axis in axes if not isinstance(axis, Step))

    def _is_static(self, affines: Iterable[Affine]) -> bool:
        """Whether these are constants, once all that is to be unrolled has been."""
        affines = list(affines)
        is_unrolled = not any(isinstance(a, Step) or a in self._threads for a in axes_of(affines))
        return is_unrolled and not computed_in(affines)

    def _add(self, axes: frozenset[Axis], size: float, instructions: float) -> None:
        self._work.code_size += round(size * self._copies(axes))
        self._work.instructions += instructions * self.points(axes)

    # ---- What the walk reports ----

    def computes(self, value: Value) -> None:
        self._computed.append(value)

    def waits(self, path: Path, step: frozenset[Axis]) -> None:
        self._work.path = self._work.path.then(path, self.points(step))

    def combines(self, terms: Placement, dtype: np.dtype, around: frozenset[Axis]) -> Path:
        """The threads that share the terms of a reduction add up their totals."""
        sides = [dealt.side for dealt in terms.dealt.values()]
        rounds = sum(int(math.log2(side.within.extent)) for side in sides)
        warps = math.prod(side.warps.extent for side in sides)
        if warps > 1 and self._team.scope is Scope.GRID:
            return self._across_grid(around)
        self._add(around, 2 * rounds, 2 * rounds)
        self._work.shuffles += rounds * self.points(around)
        if warps == 1:
            return Path(rounds, rounds)
        self._add(around, 3 + 1.25 * warps, 2 + 1.25 * warps)
        self._work.shared_words += (1 + warps) * self.points(around)
        results = self._copies(around) * extent_of(around.intersection(self._team.axes))
        self._work.published_bytes += _padded_bytes((results, warps), dtype)
        each = _padded_bytes((results // self._copies(around), warps), dtype) + WIDEST_ACCESS
        self._work.most_published_bytes += self._copies(around) * each
        return Path(rounds + math.log2(warps), rounds, barriers=1)

    def keeps_terms(self, terms: Placement, results: frozenset[Axis]) -> None:
        """Long unrolled sums come one after the other, so the first keeps what others share."""
        if terms.dealt and terms.held > WARP and (count := self._copies(results)) > 1:
            self._work.phase_words = max(self._work.phase_words, terms.held * count)

    def _across_grid(self, around: frozenset[Axis]) -> Path:
        """Totals meet in a warp, then in a block, and then in global memory."""
        kept, blocks = extent_of(around.intersection(self._team.axes)), self._team.form.blocks
        loads = ceil_div(blocks * kept, WARP)
        self._add(around, 2 * _GRID_ROUNDS + 4 * loads, 2 * _GRID_ROUNDS + 3 * loads)
        self._work.shuffles += (_GRID_ROUNDS + loads) * self.points(around)
        totals = self._copies(around) * kept * WARP * F64.itemsize
        self._work.published_bytes += totals // 4
        self._work.most_published_bytes += totals
        return Path(_GRID_ROUNDS, _GRID_ROUNDS, barriers=1, crossings=1)

    def runs(self, running: Running, placement: Placement, axes: frozenset[Axis]) -> Path:
        """A thread combines its own terms. In each cycle it gets the total of those before it."""
        cost, dealt = OPS[RUNNING[running.node.kind]].cost, placement.dealt.get(running.axis)
        if dealt is None:
            self._add(axes, cost, cost)
            return Path(cost * running.length)
        warps, stretches = dealt.side.warps.extent, self._copies(axes) / dealt.width
        rounds = math.log2(dealt.side.threads)
        each = 2 * cost + ((3 + 2 * cost) * rounds + 8 * (warps > 1)) / dealt.width
        self._add(axes, each, each)
        if warps > 1 and self._team.scope is Scope.GRID:
            cycles = Axis(math.ceil(stretches))
            return self._across_grid(axes.intersection(self._steps) | {cycles}).then(
                Path(cost * dealt.slots)
            )
        self._work.shuffles += 2 * rounds * self.points(axes) / dealt.width
        if warps > 1:
            totals = 2 * _padded_bytes(
                (WARP // dealt.side.within.extent, warps), running.accumulator
            )
            self._work.published_bytes += math.ceil(stretches) * totals
            self._work.most_published_bytes += math.ceil(stretches) * totals
        serial = dealt.width + rounds + dealt.slots / dealt.width
        return Path(cost * serial, rounds, barriers=warps > 1)

    def holds(self, placement: Placement, var: Var, across: frozenset[Axis] | None = None) -> None:
        """A carry is held `across` the steps of its loop."""
        count, work = placement.held, self._work
        if placement.storage is Storage.LOCAL:
            work.local_bytes += count * var.dtype.itemsize
        elif placement.storage is Storage.REGISTERS and across is not None:
            work.registers[self.points(across)] += count * _words(var)
            work.code_size += count
        elif placement.storage is Storage.REGISTERS:
            work.phase_words = max(work.phase_words, count * _words(var))

    def publishes(
        self, placement: Placement, var: Var, own: Position, foreign: Sequence[Position]
    ) -> Path:
        """The threads write their `own` elements, and read those of others."""
        work = self._work
        if self._team.form.tiles:
            return self._in_tiles(placement, var, foreign)
        self._shares(placement, var, (own, *foreign))
        if self._team.scope is Scope.GRID:
            return self._crosses(placement, var, foreign)
        work.published_bytes += (whole := _padded_bytes(placement.own(var.shape), var.dtype))
        work.most_published_bytes += whole + WIDEST_ACCESS
        if self._team.is_blocked:
            threads = [dealt.side.threads for dealt in placement.dealt.values()]
            by_slot = _padded_bytes(threads, var.dtype) + WIDEST_ACCESS
            work.most_published_bytes += placement.held * by_slot
        return Path(barriers=1)

    def _crosses(self, placement: Placement, var: Var, foreign: Sequence[Position]) -> Path:
        """An array goes through the L2 cache. No block need read more than all of it."""
        around, team = self._around.get(var, frozenset()), self._team
        nbytes = math.prod(placement.own(var.shape)) * var.dtype.itemsize
        read = sum(
            extent_of(axes_of(at) & {*team.axes})
            * self.points(axes_of(at) - around)
            * (_SECTOR_WORDS * WORD if computed_in(at) else var.dtype.itemsize)
            for at in foreign
        )
        self._work.crossing_bytes += self.points(around) * (
            nbytes + min(read, team.form.blocks * nbytes)
        )
        if nbytes > H100.tuning.mirrored_bytes:
            self._work.cache_cycles += sum(self.points(axes_of(at) | around) for at in foreign)
        return Path(barriers=1, crossings=1)

    def _in_tiles(self, placement: Placement, var: Var, foreign: Sequence[Position]) -> Path:
        """A thread reads the border of its patch from its neighbours, and all else from afar."""
        around, work, far = self._around.get(var, frozenset()), self._work, list[Position]()
        reads, reach = 0.0, 0
        for position in foreign:
            steps = [dealt.steps_to(position[d]) for d, dealt in placement.dealt.items()]
            if None in steps:
                far.append(position)
                continue
            pairs = zip(steps, placement.dealt.values(), strict=True)
            inside = math.prod(max(1 - (n or 0) / dealt.width, 0) for n, dealt in pairs)
            reads += (1 - inside) * self._copies(axes_of(position))
            reach = max(reach, *filter(None, steps), 0)
        written = min(math.ceil(reads), placement.held)
        self._add(around, ACCESS_SIZE * (reads + written), reads + written)
        work.cache_cycles += (reads + written) * _words(var) * self.points(around) / 2
        work.near_words += written * _words(var)
        work.most_near_words += placement.held * _words(var)
        if not far:
            return Path(barriers=1, reach=reach)
        for position in far:
            self._add(axes_of(position) | around, ACCESS_SIZE, 1)
        return self._crosses(placement, var, far).then(Path(reach=reach))

    def _shares(self, placement: Placement, var: Var, positions: Iterable[Position]) -> None:
        around = self._around.get(var, frozenset())
        # Of a stretch of neighbouring elements, only those at its ends are read by others.
        stretches = (x.width for x in placement.dealt.values() if x.side.is_blocked)
        ends = 1 / max(stretches, default=1)
        for position in positions:
            share = 1 if computed_in(position) else ends
            axes, (*_, last) = axes_of(position) | around, placement.own(position)
            slots = (atom for atom, c in last.terms.items() if c == 1)
            is_wide = share == 1 and any(self._is_static([Affine.of(atom)]) for atom in slots)
            instructions = 1 / VECTOR_WORDS if is_wide else share
            self._add(axes, ACCESS_SIZE * instructions, instructions)
            self._work.shared_words += share * _words(var) * self.points(axes)

    def buffers(self, carried: Var, position: Position, step: frozenset[Axis]) -> None:
        """A phase cannot overwrite what it may still read, so a second one copies its result."""
        axes = axes_of(position) | step
        self._work.local_bytes += self.points(axes_of(position) - step) * carried.dtype.itemsize
        for _ in ("store", "load"):
            self._access(Storage.LOCAL, position, axes)

    def accesses(self, placement: Placement, position: Position, around: frozenset[Axis]) -> None:
        if placement.storage in (Storage.LOCAL, Storage.GLOBAL):
            axes = axes_of(position) | around
            self._access(placement.storage, position, axes, placement.shape, is_store=True)

    def reads(self, placement: Placement, position: Position, around: frozenset[Axis]) -> None:
        """One of the thread's own elements."""
        self.accesses(placement, position, around)
        indices = zip(placement.within(position) or (), placement.extents, strict=False)
        choices = [extent for index, extent in indices if not self._is_static([index])]
        if placement.storage in (Storage.REGISTERS, Storage.SHARED) and choices:
            self._add(axes_of(position) | around, *[_PICK * math.prod(choices)] * 2)

    def operand(
        self, var: Var, held: int, positions: Iterable[Position], initial: Collection[Position]
    ) -> None:
        """What is read at the same place on every step is read once, and waits in registers."""
        fixed = kept = copies = reads = 0
        is_common = True
        for position in positions:
            axes = axes_of(position)
            if any(isinstance(axis, Step) for axis in axes):
                self._access(Storage.GLOBAL, position, axes, var.shape)
                self._work.streamed += 0 if self._is_in_phase(axes) else self.points(axes)
                copies += self._copies(axes)
                reads += self.points(axes) * self._team.threads
            else:
                fixed += self._copies(axes)
                kept += self._copies(axes) * (
                    position not in initial and axes.isdisjoint(self._steps)
                )
                is_common &= axes.isdisjoint(self._lanes)
        fixed, kept = min(fixed, held), min(kept, held)
        if is_literal(var):
            self._work.code_size += fixed
            return
        self._add(frozenset(), ACCESS_SIZE * fixed, fixed)
        self._work.registers[self._work.steps] += kept * _words(var)
        self._work.invariant_words += kept * _words(var)
        self._work.common_words += kept * _words(var) * is_common
        self._work.operands[var] = OperandUse(copies + fixed, reads)

    def _access(
        self,
        storage: Storage,
        position: Position,
        axes: frozenset[Axis],
        shape: Sequence[int] = (),
        is_store: bool = False,
    ) -> None:
        runs, work = self.points(axes), self._work
        self._add(axes, ACCESS_SIZE, 1)
        in_phase = self._is_in_phase(axes)
        if storage is Storage.LOCAL or in_phase:
            work.accesses += runs
        if storage is Storage.LOCAL:
            work.local_traffic += runs * WORD
        elif in_phase and not axes.isdisjoint(self._lanes):
            work.scattered += runs
        if storage is Storage.LOCAL:
            work.cache_cycles += runs
            return
        lines, sectors, words = self._footprint(position, shape)
        work.cache_cycles += runs * max(lines, sectors / 2)
        if not (in_phase or computed_in(position)):
            work.strided_lines += runs * max(lines - words / _LINE_WORDS, 0)
        work.wasted_words += runs * (sectors * _SECTOR_WORDS - words) * is_store

    def _footprint(self, position: Position, shape: Sequence[int]) -> tuple[float, float, float]:
        """The cache lines, sectors and words of a warp's access, for each element of a thread."""
        threads = math.prod(self._in_warp.get(axis, 1) for axis in axes_of(position))
        last = next((c for c in reversed(position) if c != ZERO), ZERO)
        strides = {a: abs(c) for a, c in last.terms.items() if isinstance(a, Axis)}
        abreast = math.prod(self._in_warp.get(axis, 1) for axis in strides)
        stride = min(
            (c for axis, c in strides.items() if self._in_warp.get(axis, 1) > 1), default=0
        )
        own = stride or self._copies(last.axes)
        length = next((n for n in reversed(shape) if n > 1), 1)
        width = math.gcd(power_below(own), length, VECTOR_WORDS)
        span = (abreast - 1) * stride + width
        rows = threads / abreast / width
        sectors = min(math.ceil(span / _SECTOR_WORDS), abreast)
        return rows * math.ceil(span / _LINE_WORDS), rows * sectors, threads

    def _is_in_phase(self, axes: frozenset[Axis]) -> bool:
        return any(isinstance(axis, Step) and axis not in self._steps for axis in axes)

    def total(self) -> ThreadWork:
        folded: set[Value] = set()  # what unrolling makes a constant
        for value in postorder(self._computed):
            if isinstance(value, Apply):
                chooses = value.op is OPS["select"] and value.arguments[0] in folded
                if folded.issuperset(value.arguments):
                    folded.add(value)
                elif not chooses:
                    self._add(value.axes, value_size(value), value.cost)
                    if F64 in (value.dtype, value.arguments[-1].dtype):
                        self._work.doubles += value.cost * self.points(value.axes)
                    if value.axes.isdisjoint(self._lanes):
                        self._work.shared += value.cost * self.points(value.axes)
            elif isinstance(value, Const) or (
                isinstance(value, Index) and self._is_static(value.affines)
            ):
                folded.add(value)
            elif isinstance(value, Index):
                self._add(value.axes, value_size(value) + 1, value_size(value) + 1)
        return self._work


def expected_steps(loop: LoopNode, is_in_while: bool = False) -> Iterator[tuple[LoopNode, int]]:
    """For each loop of a nest. A while loop in another mostly refines a step, and is short."""
    is_short = is_in_while or loop.is_decomposed
    yield loop, loop.control.length or (INNER_WHILE_STEPS if is_short else WHILE_STEPS)
    for inner in (node for node in loop.body if isinstance(node, LoopNode)):
        yield from expected_steps(inner, is_in_while or not loop.control.length)


def _in_warp(mapping: Mapping) -> dict[Axis, int]:
    """How many points of each axis the threads of one warp have between them."""
    found, room = {}, WARP
    for axis in reversed((*mapping.lanes, *mapping.row)):
        found[axis] = min(axis.extent, room)
        room = max(room // axis.extent, 1)
    return found


def _padded_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(padded(shape, dtype)) * dtype.itemsize


def _words(var: Var) -> int:
    return max(var.dtype.itemsize // WORD, 1)


def is_literal(var: Var) -> bool:
    """Whether it is cheaply made from nothing, like a mask, so the compiler knows its values."""
    nodes = list(
        islice(producers([var], lambda node: node.inputs, lambda _: False), _LITERAL_NODES + 1)
    )
    if var.node is None or var.node not in nodes or any(family_of(n) is None for n in nodes):
        return var.constant is not None
    from_nothing = all(v.node or v.constant is not None for node in nodes for v in node.inputs)
    return from_nothing and sum(RULES[node.kind].cost(node) for node in nodes) <= _LITERAL_NODES
