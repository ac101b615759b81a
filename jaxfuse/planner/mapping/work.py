"""What a mapping makes one thread do, counted from generic positions."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from jaxfuse.ir.affine import ZERO, Affine, Axis, Position, Step
from jaxfuse.ir.code_size import ACCESS_SIZE, value_size
from jaxfuse.ir.dtypes import F64
from jaxfuse.ir.gpu import H100, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.powers import power_below
from jaxfuse.ir.values import (
    WHILE_STEPS,
    Apply,
    Const,
    Index,
    Value,
    axes_of,
    computed_in,
    postorder,
)
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var, producers
from jaxfuse.planner.mapping.mapping import Mapping, OperandUse, Placement
from jaxfuse.planner.rules import RULES, family_of

INNER_WHILE_STEPS = 4  # what estimates take for a while loop inside another
_PICK = 2  # instructions for each register that a computed index could mean
_LITERAL_NODES = 8  # the most that the compiler is trusted to fold
SECTOR_WORDS, _LINE_WORDS = 8, 32


class Path(NamedTuple):
    """A chain of dependences. No number of threads makes it shorter."""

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
    common_instructions: float = 0  # those of them that are the same in all lanes
    accesses: float = 0  # of local memory, or within inner loops
    scattered: float = 0  # those for which each thread of a warp has a cache line of its own
    streamed: float = 0  # loads of operands, outside inner loops, that change with the step
    local_traffic: float = 0  # bytes
    shuffles: float = 0
    shared_words: float = 0  # that are written to shared memory or read from it
    crossing_bytes: float = 0  # that its team writes to the L2 cache, or reads there
    near_words: int = 0  # of its patch, that it publishes in a tile
    most_near_words: int = 0  # if it publishes all of each patch
    cache_cycles: float = 0  # for which the accesses of its whole warp keep the L1 cache busy
    strided_lines: float = 0  # that the warp's `xs` and `ys` touch on top, for lying apart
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

    @property
    def own_instructions(self) -> float:
        return self.instructions - self.common_instructions


class Tally:
    def __init__(self, loop: LoopNode, mapping: Mapping) -> None:
        self._lanes, self._team = frozenset(mapping.lanes), mapping.team
        self._threads = self._lanes.union(mapping.row)
        self._in_warp = _in_warp(mapping)
        self._steps = frozenset(mapping.steps.values())
        self._expected = {mapping.step_of(each): steps for each, steps in expected_steps(loop)}
        self._computed: list[Value] = []
        self.work = ThreadWork(steps=max(self.points(step.axes) for step in self._steps))

    def points(self, axes: Iterable[Axis]) -> int:
        """How many a thread goes through, of those that are not other threads'."""
        own = (axis for axis in axes if axis not in self._threads)
        return math.prod(self._expected.get(axis, axis.extent) for axis in own)

    def copies(self, axes: frozenset[Axis]) -> int:
        return self.points(axis for axis in axes if not isinstance(axis, Step))

    def is_static(self, affines: Iterable[Affine]) -> bool:
        """Whether these are constants, once all that is to be unrolled has been."""
        affines = list(affines)
        is_unrolled = not any(isinstance(a, Step) or a in self._threads for a in axes_of(affines))
        return is_unrolled and not computed_in(affines)

    def add(self, axes: frozenset[Axis], size: float, instructions: float) -> None:
        self.work.code_size += round(size * self.copies(axes))
        self.work.instructions += instructions * self.points(axes)

    # ---- What the walk reports ----

    def computes(self, value: Value) -> None:
        self._computed.append(value)

    def waits(self, path: Path, step: frozenset[Axis]) -> None:
        self.work.path = self.work.path.then(path, self.points(step))

    def keeps_terms(self, terms: Placement, results: frozenset[Axis]) -> None:
        """Long unrolled sums come one after the other, so the first keeps what others share."""
        if terms.dealt and terms.held > WARP and (count := self.copies(results)) > 1:
            self.work.phase_words = max(self.work.phase_words, terms.held * count)

    def holds(self, placement: Placement, var: Var, across: frozenset[Axis] | None = None) -> None:
        """A carry is held `across` the steps of its loop."""
        count, work = placement.held, self.work
        if placement.storage is Storage.LOCAL:
            work.local_bytes += count * var.dtype.itemsize
        elif placement.storage is Storage.REGISTERS and across is not None:
            work.registers[self.points(across)] += count * words_of(var)
            work.code_size += count
        elif placement.storage is Storage.REGISTERS:
            work.phase_words = max(work.phase_words, count * words_of(var))

    def double_buffers(self, carried: Var, position: Position, step: frozenset[Axis]) -> None:
        """A phase cannot overwrite what it may still read, so a second one copies its result."""
        axes = axes_of(position) | step
        self.work.local_bytes += self.points(axes_of(position) - step) * carried.dtype.itemsize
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
        choices = [extent for index, extent in indices if not self.is_static([index])]
        if placement.storage in (Storage.REGISTERS, Storage.SHARED) and choices:
            self.add(axes_of(position) | around, *[_PICK * math.prod(choices)] * 2)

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
                self.work.streamed += 0 if self._is_in_phase(axes) else self.points(axes)
                copies += self.copies(axes)
                reads += self.points(axes) * self._team.threads
            else:
                fixed += self.copies(axes)
                kept += self.copies(axes) * (
                    position not in initial and axes.isdisjoint(self._steps)
                )
                is_common &= axes.isdisjoint(self._lanes)
        fixed, kept = min(fixed, held), min(kept, held)
        if is_literal(var):
            self.work.code_size += fixed
            return
        self.add(frozenset(), ACCESS_SIZE * fixed, fixed)
        self.work.registers[self.work.steps] += kept * words_of(var)
        self.work.invariant_words += kept * words_of(var)
        self.work.common_words += kept * words_of(var) * is_common
        self.work.operands[var] = OperandUse(copies + fixed, reads)

    def _access(
        self,
        storage: Storage,
        position: Position,
        axes: frozenset[Axis],
        shape: Sequence[int] = (),
        is_store: bool = False,
    ) -> None:
        runs, work = self.points(axes), self.work
        self.add(axes, ACCESS_SIZE, 1)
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
        work.wasted_words += runs * (sectors * SECTOR_WORDS - words) * is_store

    def _footprint(self, position: Position, shape: Sequence[int]) -> tuple[float, float, float]:
        """The cache lines, sectors and words of a warp's access, for each element of a thread."""
        threads = math.prod(self._in_warp.get(axis, 1) for axis in axes_of(position))
        last = next((c for c in reversed(position) if c != ZERO), ZERO)
        strides = {a: abs(c) for a, c in last.terms.items() if isinstance(a, Axis)}
        abreast = math.prod(self._in_warp.get(axis, 1) for axis in strides)
        stride = min(
            (c for axis, c in strides.items() if self._in_warp.get(axis, 1) > 1), default=0
        )
        own = stride or self.copies(last.axes)
        length = next((n for n in reversed(shape) if n > 1), 1)
        width = math.gcd(power_below(own), length, VECTOR_WORDS)
        span = (abreast - 1) * stride + width
        rows = threads / abreast / width
        sectors = min(math.ceil(span / SECTOR_WORDS), abreast)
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
                    self.add(value.axes, value_size(value), value.cost)
                    if F64 in (value.dtype, value.arguments[-1].dtype):
                        self.work.doubles += value.cost * self.points(value.axes)
                    if value.axes.isdisjoint(self._lanes):
                        self.work.common_instructions += value.cost * self.points(value.axes)
            elif isinstance(value, Const) or (
                isinstance(value, Index) and self.is_static(value.affines)
            ):
                folded.add(value)
            elif isinstance(value, Index):
                self.add(value.axes, value_size(value) + 1, value_size(value) + 1)
        return self.work


def expected_steps(loop: LoopNode, is_in_while: bool = False) -> Iterator[tuple[LoopNode, int]]:
    """For each loop of a nest. A while loop in another mostly refines a step, and is short."""
    is_short = is_in_while or loop.is_decomposed
    yield loop, loop.control.length or (INNER_WHILE_STEPS if is_short else WHILE_STEPS)
    for inner in loop.inner_loops:
        yield from expected_steps(inner, is_in_while or not loop.control.length)


def _in_warp(mapping: Mapping) -> dict[Axis, int]:
    """How many points of each axis the threads of one warp have between them."""
    found, room = {}, WARP
    for axis in reversed((*mapping.lanes, *mapping.row)):
        found[axis] = min(axis.extent, room)
        room = max(room // axis.extent, 1)
    return found


def words_of(var: Var) -> int:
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
