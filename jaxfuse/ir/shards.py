"""One shard of a plan: the same plan over smaller extents and buffers.

An axis that is dealt out to `count` shards is rewritten as `shard * extent + axis`. Where that
turns a coordinate into `shard * size + rest`, the buffer's dimension can be cut too, and `rest`
addresses the piece. Everywhere else (an iota, a random counter, a buffer that stays whole) the
kernel reads the number of its shard from one more operand.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from jaxfuse.ir.affine import Affine, Atom, Axis, Position, along
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import (
    AfterLoop,
    Apply,
    Buffer,
    Computed,
    Final,
    Index,
    Load,
    Loop,
    Partial,
    Published,
    Reduce,
    SharedBuffer,
    Store,
    Value,
    extent_of,
)

V = TypeVar("V", bound=Value)

CutBy = tuple[Axis | None, ...]
"""For each dimension of a buffer, the axis whose shards each hold one piece of it."""


def divisible_axes(plan: Plan) -> tuple[Axis, ...]:
    """The axes whose points never meet inside the kernel."""
    return (*plan.lanes, *plan.row) if plan.split == plan.row else plan.lanes


def piece(extent: int, count: int) -> int:
    """The extent of each of `count` shards. The last ones are padded if they must be."""
    return ceil_div(extent, count)


class Split:
    """A plan with some of its axes dealt out to `counts` shards."""

    def __init__(self, plan: Plan, counts: Mapping[Axis, int]) -> None:
        self.plan, self.counts = plan, counts
        self.local = {axis: Axis(piece(axis.extent, count)) for axis, count in counts.items()}
        self.shard = {axis: Axis(count) for axis, count in counts.items()}
        self._positions: dict[Buffer, list[Position]] = {}
        for access in plan.accesses:
            self._positions.setdefault(access.buffer, []).append(access.position)

    def is_sound(self) -> bool:
        """Whether the shards' results, side by side or combined, are the plan's."""
        plan = self.plan
        padded = any(axis.extent % count for axis, count in self.counts.items())
        # Padding holds anything: it would count in a partial result, and might never leave a loop.
        if padded and (plan.split or any(loop.condition for loop in plan.loops)):
            return False
        if plan.split and not self.kept(plan.split):
            return False
        return all(
            store.axes.intersection(self.counts) <= set(self.cut_by(store.buffer))
            for store in plan.accesses
            if isinstance(store, Store)
        )

    def cut_by(self, buffer: Buffer) -> CutBy:
        """How the buffer can be cut so that no shard touches the piece of another."""
        return tuple(
            next((axis for axis in self.counts if self._cuts(axis, buffer, d)), None)
            for d in range(len(buffer.shape))
        )

    def kept(self, axes: Sequence[Axis] | frozenset[Axis]) -> tuple[Axis, ...]:
        """A shard's own axes. As everywhere, one with a single point is left out."""
        local = (self.local.get(axis, axis) for axis in axes)
        return tuple(new for new, old in zip(local, axes) if new is old or new.extent > 1)

    def shard_of(self, buffer: Buffer, cut_by: CutBy) -> Buffer:
        """The piece of a buffer that one shard holds."""
        shape = [piece(n, self.counts[a]) if a else n for n, a in zip(buffer.shape, cut_by)]
        if any(isinstance(s, Partial) and s.buffer is buffer for s in self.plan.stores):
            shape[0] = min(shape[0], max(2, extent_of(self.kept(self.plan.split)) // 8))
        return Buffer(tuple(shape), buffer.dtype)

    def coordinate(self, affine: Affine, size: int = 0, cut_by: Axis | None = None) -> Affine:
        """An index in terms of the shards and their own axes; within the piece, if it is cut."""

        def divided(atom: Atom) -> Affine:
            if isinstance(atom, Axis) and atom in self.counts:
                return along(self.shard[atom]) * self.local[atom].extent + along(self.local[atom])
            return Affine.of(atom)

        whole = affine.substitute(divided)
        if cut_by is None:
            return whole
        return whole - along(self.shard[cut_by]) * piece(size, self.counts[cut_by])

    def _cuts(self, axis: Axis, buffer: Buffer, d: int) -> bool:
        size = buffer.shape[d]
        for position in self._positions[buffer]:
            if axis not in position[d].axes:
                return False
            rest = self.coordinate(position[d], size, axis)
            inside = rest.lo >= 0 and rest.hi < piece(size, self.counts[axis])
            if not inside or self.shard[axis] in rest.axes:
                return False
        return True


class Rewriter:
    """Builds the plan of one shard.

    `pieces` gives the local form of each buffer and how it was cut. `number_of` gives an int32
    scalar buffer that will hold the shard's number along an axis.
    """

    def __init__(
        self,
        split: Split,
        pieces: Mapping[Buffer, tuple[Buffer, CutBy]],
        number_of: Callable[[Axis], Buffer],
    ) -> None:
        self.split, self.pieces = split, dict(pieces)
        for local in (*split.plan.local_buffers, *split.plan.shared_buffers):
            owners = frozenset(split.kept(local.owners))
            self.pieces[local] = replace(local, owners=owners), (None,) * len(local.shape)
        self.pieces |= {table: (table, (None,) * len(table.shape)) for table in split.plan.tables}
        self.numbers: dict[Atom, Computed] = {
            shard: Computed(Load(I32, frozenset(), number_of(axis), ()), shard.hi)
            for axis, shard in split.shard.items()
        }
        self.values: dict[Value, Value] = {}
        self.loops: dict[Loop, Loop] = {}

    def plan(self) -> Plan:
        plan, kept = self.split.plan, self.split.kept
        for value in plan.values:
            self._value(value)
        stores, loops = tuple(map(self._store, plan.stores)), tuple(map(self._loop, plan.loops))
        return replace(
            plan,
            lanes=kept(plan.lanes),
            row=kept(plan.row),
            split=kept(plan.split),
            stores=stores,
            loops=loops,
        )

    def _value(self, old: V) -> V:
        if old not in self.values:
            axes = frozenset(self.split.kept(old.axes))
            self.values[old] = replace(self._rewired(old), axes=axes)
        return cast(V, self.values[old])

    def _rewired(self, old: Value) -> Value:
        match old:
            case Index():
                return replace(old, affine=self._bound(self.split.coordinate(old.affine)))
            case Load():
                buffer, after = self.pieces[old.buffer][0], old.after and self._value(old.after)
                return replace(old, buffer=buffer, position=self._position(old), after=after)
            case Apply():
                return replace(old, arguments=tuple(map(self._value, old.arguments)))
            case Reduce():
                return replace(old, operand=self._value(old.operand))
            case Published():
                stores = tuple(map(self._store, old.stores))
                return replace(old, buffer=cast(SharedBuffer, stores[0].buffer), stores=stores)
            case Final():
                return replace(old, loop=self._loop(old.loop), carry=self._value(old.carry))
            case AfterLoop():
                return replace(old, loop=self._loop(old.loop))
        return old

    def _loop(self, old: Loop) -> Loop:
        if old not in self.loops:
            self.loops[old] = replace(
                old,
                carries=tuple(map(self._value, old.carries)),
                inits=tuple(map(self._value, old.inits)),
                nexts=tuple(map(self._value, old.nexts)),
                after=tuple(map(self._value, old.after)),
                condition=old.condition and self._value(old.condition),
            )
        return self.loops[old]

    def _store(self, old: Store) -> Store:
        return replace(
            old,
            buffer=self.pieces[old.buffer][0],
            position=self._position(old),
            value=self._value(old.value),
            axes=frozenset(self.split.kept(old.axes)),
        )

    def _position(self, access: Load | Store) -> Position:
        dimensions = zip(access.position, access.buffer.shape, self.pieces[access.buffer][1])
        return tuple(self._bound(self.split.coordinate(*each)) for each in dimensions)

    def _bound(self, affine: Affine) -> Affine:
        """With the shards' numbers and the computed indices as values of the new plan."""

        def bound(atom: Atom) -> Affine:
            if isinstance(atom, Computed):
                return Affine.of(Computed(self._value(atom.value), atom.limit))
            return Affine.of(self.numbers.get(atom, atom))

        return affine.substitute(bound)
