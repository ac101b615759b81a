"""A plan is the stores of one domain with all that they need, and a kernel is some plans."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from jaxfuse.ir.affine import Affine, Axis
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.ops import OPS, Op
from jaxfuse.ir.powers import round_up
from jaxfuse.ir.values import (
    WHILE_STEPS,
    Apply,
    Buffer,
    Load,
    LocalBuffer,
    Loop,
    NonNegative,
    Partial,
    Published,
    Reduce,
    SharedBuffer,
    Store,
    Table,
    Temporary,
    Value,
    extent_of,
    postorder,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Tile:
    """A block's threads along one axis of a team. Its ghosts repeat what its neighbours own."""

    owned: int
    ghosts: int  # at either end

    @property
    def threads(self) -> int:
        return self.owned + 2 * self.ghosts


@dataclass(frozen=True)
class TeamForm:
    """How a team meets the blocks of a launch, and the lanes."""

    blocks: int = 1
    problems: int = 1  # that it takes side by side, with one copy of their weights
    is_grid: bool = False  # or else several blocks are a cluster
    tiles: tuple[Tile, ...] = ()  # one for each axis of a grid's row, if its blocks overlap

    def scope(self, threads: int) -> Scope:
        if self.blocks > 1:
            return Scope.GRID if self.is_grid else Scope.CLUSTER
        return Scope.THREAD if threads == 1 else Scope.WARP if threads <= WARP else Scope.BLOCK

    def threads_in_block(self, threads: int) -> int:
        """Of a team of so many. A tile is filled up to whole warps."""
        if self.tiles:
            return round_up(math.prod(tile.threads for tile in self.tiles), WARP)
        return threads // self.blocks


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What is computed over one domain.

    The points of `lanes` are independent. Those of `row` meet in `Reduce` nodes. `split` is empty,
    or it is the lanes (sums down the columns), or the row (of a plan with no `Reduce`).

    With a `team`, each point of the row is one thread of it, in row-major order.
    """

    lanes: tuple[Axis, ...]
    row: tuple[Axis, ...]
    stores: tuple[Store, ...]
    loops: tuple[Loop, ...] = ()  # those of one parent are listed in the order that they run in
    split: tuple[Axis, ...] = ()
    team: TeamForm | None = None

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """Every value, after its operands."""
        roots = [value for loop in self.loops for value in (*loop.after, *loop.inits, *loop.body)]
        roots += [value for store in self.stores for value in store.operands]
        return tuple(postorder(roots))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(value for value in self.values if isinstance(value, Load))

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        """Those to operands and results."""
        every: tuple[Load | Store, ...] = (*self.loads, *self.stores)
        return tuple(x for x in every if not isinstance(x.buffer, Temporary | Table))

    @cached_property
    def local_buffers(self) -> tuple[LocalBuffer, ...]:
        stored = dict.fromkeys(store.buffer for store in self.stores)
        return tuple(buffer for buffer in stored if isinstance(buffer, LocalBuffer))

    @cached_property
    def shared_buffers(self) -> tuple[SharedBuffer, ...]:
        published = (value.buffer for value in self.values if isinstance(value, Published))
        written = dict.fromkeys([*(store.buffer for store in self.stores), *published])
        return tuple(buffer for buffer in written if isinstance(buffer, SharedBuffer))

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        return tuple(dict.fromkeys(x.buffer for x in self.loads if isinstance(x.buffer, Table)))

    @cached_property
    def reductions(self) -> tuple[Reduce, ...]:
        return tuple(value for value in self.values if isinstance(value, Reduce))

    def spans_warps(self, reduction: Reduce) -> bool:
        """Whether shuffles alone cannot combine a team's totals."""
        first = min(map(self.row.index, reduction.over))
        return bool(self.tiles or (self.team and extent_of(self.row[first:]) > WARP))

    def totals_in_warp(self, reduction: Reduce) -> int:
        """Of one that spans warps: a total for each thread of a minor side that it keeps apart."""
        minor = self.row[max(map(self.row.index, reduction.over)) + 1 :]
        return 1 if reduction.axes.isdisjoint(minor) else extent_of(minor)

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return self.team.tiles if self.team else ()

    @property
    def scope(self) -> Scope:
        """Of its team."""
        return self.team.scope(extent_of(self.row)) if self.team else Scope.THREAD

    @cached_property
    def selects(self) -> tuple[Apply, ...]:
        return tuple(v for v in self.values if isinstance(v, Apply) and v.op is OPS["select"])

    @cached_property
    def position_tests(self) -> frozenset[NonNegative]:
        """The conditions by which selects choose a piece of a concatenation, or padding."""
        conditions = (select.arguments[0] for select in self.selects)
        return frozenset(each for each in conditions if isinstance(each, NonNegative))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(x.buffer for x in self.accesses if isinstance(x, Store)))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        loads = (x for x in self.accesses if isinstance(x, Load))
        return tuple(dict.fromkeys(load.buffer for load in loads if load.after is None))

    @property
    def size(self) -> int:
        return extent_of((*self.lanes, *self.row))

    @cached_property
    def instructions(self) -> int:
        """About how many one point takes, if each loop ran once."""
        return sum(value.cost for value in self.values)

    @property
    def work(self) -> int:
        """About how many instructions all points take."""
        return self.size * sum(value.cost * self.repeats(value.axes) for value in self.values)

    def repeats(self, axes: frozenset[Axis]) -> int:
        """About how often the loops run something that varies over `axes`."""
        around = (loop for loop in self.loops if loop.step in axes)
        return math.prod(WHILE_STEPS if loop.condition else loop.step.extent for loop in around)

    @property
    def overruns(self) -> bool:
        return any(loop.may_overrun for loop in self.loops)

    @property
    def diverges(self) -> bool:
        """Whether lanes must leave a loop at different times."""
        conditions = (x.condition for x in self.loops if x.condition and not x.may_overrun)
        return any(not condition.axes.isdisjoint(self.lanes) for condition in conditions)

    @property
    def teams_part(self) -> bool:
        """Whether the teams of a warp may leave a `while` at different times.

        That is so even with one problem: the teams that only fill up its warp leave at once.
        """
        has_while = any(loop.condition for loop in self.loops)
        return self.team is not None and has_while and (self.diverges or not self.lanes)

    @property
    def splits_lanes(self) -> bool:
        return bool(self.split) and self.split != self.row

    @property
    def partials(self) -> int:
        """How many partial results each split reduction leaves."""
        return next((s.buffer.shape[0] for s in self.stores if isinstance(s, Partial)), 0)

    @cached_property
    def affines(self) -> tuple[Affine, ...]:
        """Each distinct index expression, down to the operands of divisions."""
        nodes: tuple[Value | Store, ...] = (*self.values, *self.stores)
        whole = dict.fromkeys(affine for node in nodes for affine in node.affines)
        return tuple(dict.fromkeys(part for affine in whole for part in affine.parts()))


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """Independent plans that share one launch."""

    name: str
    plans: tuple[Plan, ...]
    in_place: dict[Buffer, Buffer] = field(default_factory=dict)  # input: the output that takes it
    follows_kernel: bool = False  # one of jaxfuse's, and not one of XLA's or a library's
    backward: bool = False  # its blocks had better start from the end of its arrays

    @property
    def has_any_order(self) -> bool:
        """Whether each block takes one stretch of the arrays, so that their order is a choice."""
        plan, *others = self.plans
        return not (others or plan.loops or plan.team or plan.split)

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for plan in self.plans for buffer in plan.inputs))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(buffer for plan in self.plans for buffer in plan.outputs)

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        nodes = [node for plan in self.plans for node in (*plan.values, *plan.stores)]
        applied = [node.op for node in nodes if isinstance(node, Apply)]
        combining = [node.monoid.op for node in nodes if isinstance(node, Reduce | Partial)]
        return tuple(dict.fromkeys([*applied, *combining]))

    @property
    def aliases(self) -> dict[int, int]:
        """`in_place` by operand and result numbers."""
        result = {buffer: i for i, buffer in enumerate(self.outputs)}
        return {
            i: result[self.in_place[b]] for i, b in enumerate(self.inputs) if b in self.in_place
        }


def once_per_plan(analysis: Callable[[Plan], T]) -> Callable[[Plan], T]:
    """Keeps each result for as long as its plan lives. A tree of arrays has hundreds of plans."""
    found: WeakKeyDictionary[Plan, T] = WeakKeyDictionary()

    @wraps(analysis)
    def recalled(plan: Plan) -> T:
        if plan not in found:
            found[plan] = analysis(plan)
        return found[plan]

    return recalled
