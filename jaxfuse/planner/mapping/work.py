"""What a mapping makes one thread do, counted from generic positions."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from jaxfuse.ir.affine import Affine, Axis, Position, Step
from jaxfuse.ir.code_size import ACCESS_SIZE, value_size
from jaxfuse.ir.gpu import WORD
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import WHILE_STEPS, Apply, Const, Index, Value, axes_of, computed_in, postorder
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var, producers
from jaxfuse.planner.mapping.mapping import Mapping, OperandUse, Placement
from jaxfuse.planner.rules import RULES, family_of

INNER_WHILE_STEPS = 4
_PICK = 2  # instructions for each register that a computed index could mean
_LITERAL_NODES = 8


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
    exchanges: float = 0  # reductions across the team
    # The words that are kept in registers from step to step, by how many steps they last.
    registers: Counter[int] = field(default_factory=Counter)
    invariant_words: int = 0  # those of them that no step changes
    local_bytes: int = 0
    steps: int = 0  # of the loop that runs the most
    operands: dict[Var, OperandUse] = field(default_factory=dict)


class Tally:
    def __init__(self, loop: LoopNode, mapping: Mapping) -> None:
        self._lanes, self._team = frozenset(mapping.lanes), mapping.team
        self._steps = frozenset(mapping.steps.values())
        self._expected = {mapping.step_of(each): steps for each, steps in expected_steps(loop)}
        self._computed: list[Value] = []
        self._work = ThreadWork(steps=max(self.points(step.axes) for step in self._steps))

    def points(self, axes: Iterable[Axis]) -> int:
        """How many a thread goes through, of those that are not its team's."""
        own = (axis for axis in axes if axis not in self._lanes and axis is not self._team.axis)
        return math.prod(self._expected.get(axis, axis.extent) for axis in own)

    def _runs(self, axes: frozenset[Axis]) -> int:
        shared = self._team.axis
        share = math.ceil(shared.extent / self._team.threads) if shared and shared in axes else 1
        return share * self.points(axes)

    def _copies(self, axes: frozenset[Axis]) -> int:
        return self._runs(frozenset(axis for axis in axes if not isinstance(axis, Step)))

    def elements(self, placement: Placement) -> int:
        """How many of an array's a thread has."""
        return placement.held * self._copies(placement.axes)

    def _is_static(self, affines: Iterable[Affine]) -> bool:
        """Whether these are constants, once all that is to be unrolled has been."""
        affines = list(affines)
        axes = axes_of(affines)
        is_unrolled = not any(isinstance(axis, Step) or axis in self._lanes for axis in axes)
        return is_unrolled and self._team.axis not in axes and not computed_in(affines)

    def _add(self, axes: frozenset[Axis], size: int, instructions: int) -> None:
        self._work.code_size += size * self._copies(axes)
        self._work.instructions += instructions * self._runs(axes)

    # ---- What the walk reports ----

    def computes(self, value: Value) -> None:
        self._computed.append(value)

    def exchanges(self, around: frozenset[Axis]) -> None:
        rounds = int(math.log2(self._team.threads))
        self._add(around, 2 * rounds, 2 * rounds)
        self._work.exchanges += rounds * self._runs(around)

    def holds(self, placement: Placement, var: Var, across: frozenset[Axis] | None = None) -> None:
        """A carry is held `across` the steps of its loop."""
        count = self.elements(placement)
        if placement.storage is Storage.LOCAL:
            self._work.local_bytes += count * var.dtype.itemsize
        elif placement.storage is Storage.REGISTERS and across is not None:
            self._work.registers[self.points(across)] += count * _words(var)
            self._work.code_size += count

    def buffers(self, carried: Var, position: Position, step: frozenset[Axis]) -> None:
        """A phase cannot overwrite what it may still read, so a second one copies its result."""
        axes = axes_of(position) | step
        self._work.local_bytes += self._runs(axes_of(position) - step) * carried.dtype.itemsize
        for _ in ("store", "load"):
            self._access(Storage.LOCAL, axes)

    def accesses(self, placement: Placement, position: Position, around: frozenset[Axis]) -> None:
        if placement.storage is not Storage.REGISTERS:
            self._access(placement.storage, axes_of(position) | around)

    def reads(self, placement: Placement, position: Position, around: frozenset[Axis]) -> None:
        self.accesses(placement, position, around)
        indices = zip(placement.own(position), placement.extents, strict=True)
        choices = [extent for index, extent in indices if not self._is_static([index])]
        if placement.storage is Storage.REGISTERS and choices:
            self._add(axes_of(position) | around, *[_PICK * math.prod(choices)] * 2)

    def operand(
        self, var: Var, held: int, positions: Iterable[Position], initial: Collection[Position]
    ) -> None:
        """What is read at the same place on every step is read once, and waits in registers."""
        fixed = kept = copies = reads = 0
        for position in positions:
            axes = axes_of(position)
            if any(isinstance(axis, Step) for axis in axes):
                self._access(Storage.GLOBAL, axes)
                self._work.streamed += 0 if self._is_in_phase(axes) else self._runs(axes)
                copies += self._copies(axes)
                reads += self._runs(axes) * (self._team.threads if self._team.axis in axes else 1)
            else:
                fixed += self._copies(axes)
                kept += self._copies(axes) * (
                    position not in initial and axes.isdisjoint(self._steps)
                )
        fixed, kept = min(fixed, held), min(kept, held)
        if _is_literal(var):
            self._work.code_size += fixed
            return
        self._add(frozenset(), ACCESS_SIZE * fixed, fixed)
        self._work.registers[self._work.steps] += kept * _words(var)
        self._work.invariant_words += kept * _words(var)
        self._work.operands[var] = OperandUse(copies + fixed, reads)

    def _access(self, storage: Storage, axes: frozenset[Axis]) -> None:
        runs, work = self._runs(axes), self._work
        self._add(axes, ACCESS_SIZE, 1)
        in_phase = self._is_in_phase(axes)
        if storage is Storage.LOCAL or in_phase:
            work.accesses += runs
        if storage is Storage.LOCAL:
            work.local_traffic += runs * WORD
        elif in_phase and not axes.isdisjoint(self._lanes):
            work.scattered += runs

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
                    if value.axes.isdisjoint(self._lanes):
                        self._work.shared += value.cost * self._runs(value.axes)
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


def _words(var: Var) -> int:
    return max(var.dtype.itemsize // WORD, 1)


def _is_literal(var: Var) -> bool:
    """Whether it is cheaply made from nothing, like a mask, so the compiler knows its values."""
    nodes = list(
        islice(producers([var], lambda node: node.inputs, lambda _: False), _LITERAL_NODES + 1)
    )
    if var.node is None or var.node not in nodes or any(family_of(n) is None for n in nodes):
        return var.constant is not None
    from_nothing = all(v.node or v.constant is not None for node in nodes for v in node.inputs)
    return from_nothing and sum(RULES[node.kind].cost(node) for node in nodes) <= _LITERAL_NODES
