"""Runs kernels in NumPy, a block of lanes at a time.

Every value is a matrix of lanes by row points, with extent 1 where it does not vary. In a phase
of a loop it has a leading dimension too.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxfuse.ir.affine import Affine, Atom, Axis, Division, Quotient, Step
from jaxfuse.ir.order import Order
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.values import (
    AfterLoop,
    Apply,
    Buffer,
    Computed,
    Const,
    Final,
    Index,
    Load,
    LocalBuffer,
    Loop,
    Monoid,
    NonNegative,
    Partial,
    Prefix,
    Published,
    Reduce,
    StepStart,
    Store,
    Value,
    extent_of,
    steps_in,
    stride_in,
)

BLOCK_ELEMENTS = 1 << 22  # over all the values of a plan, which bounds the extra memory
FEWEST_POINTS = 1024  # of a block, below which NumPy's time goes into its calls

_MOMENT = np.empty(0)


def run_kernel(kernel: Kernel, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    memory = {b: np.reshape(x, -1) for b, x in zip(kernel.inputs, operands, strict=True)}
    memory |= {buffer: np.empty(buffer.size, buffer.dtype) for buffer in kernel.outputs}
    for plan in kernel.plans:
        for store in plan.stores:
            if isinstance(store, Partial):
                memory[store.buffer][:] = store.monoid.identity.scalar
        phases = {loop.step for loop in plan.loops if loop.is_phase}
        widest = max((phase.extent for phase in phases), default=1)
        held = sum(extent_of(value.axes & phases) for value in plan.values)
        row, order = extent_of(plan.row), Order(plan)
        held += sum(buffer.size for buffer in plan.local_buffers)
        held += sum(buffer.size for buffer in plan.shared_buffers) // row
        points = max(FEWEST_POINTS // widest, BLOCK_ELEMENTS // held, 1)
        row_blocks = _blocks(row, row if plan.reductions or plan.loops or plan.team else points)
        for lanes in _blocks(extent_of(plan.lanes), max(1, points // row)):
            for row_points in row_blocks:
                _Block(plan, order, memory, lanes, row_points).run()
    return [memory[buffer].reshape(buffer.shape) for buffer in kernel.outputs]


def _blocks(extent: int, size: int) -> list[range]:
    return [range(start, min(start + size, extent)) for start in range(0, extent, size)]


def _coordinates(axes: Sequence[Axis], points: range, dimension: int) -> dict[Axis, np.ndarray]:
    flat = np.expand_dims(np.arange(points.start, points.stop), 1 - dimension)
    coordinates = {}
    for axis in reversed(axes):
        flat, coordinates[axis] = np.divmod(flat, axis.extent)
    return coordinates


def _combine(monoid: Monoid, values: np.ndarray, dimension: int) -> np.ndarray:
    """Pairwise, so that the error of a long sum grows no faster than on the GPU."""
    values = np.moveaxis(values, dimension, 0)
    while len(values) > 1:
        half = len(values) // 2
        pairs = monoid.op.evaluate(values.dtype, values[:half], values[half : 2 * half])
        values = np.concatenate([pairs, values[2 * half :]])
    # Starting from the identity, as kernels and XLA do, makes a sum of negative zeros positive.
    total = monoid.op.evaluate(values.dtype, monoid.identity.scalar, values)
    return np.moveaxis(total, 0, dimension)


def _prefixes(prefix: Prefix, values: np.ndarray) -> np.ndarray:
    """Along the last dimension but one, by doubling, as shuffles do it."""
    order, op = -1 if prefix.reverse else 1, prefix.monoid.op
    values = np.roll(np.moveaxis(values, -2, 0)[::order], 1, 0)
    values[0] = prefix.monoid.identity.scalar
    for distance in (1 << n for n in range((len(values) - 1).bit_length())):
        values[distance:] = op.evaluate(values.dtype, values[:-distance], values[distance:])
    return np.moveaxis(values[::order], 0, -2)


def _steps(loop: Loop) -> Iterator[np.ndarray]:
    """A loop's steps one by one, or all the points of a phase at once, along a new dimension."""
    if loop.is_phase:
        yield np.arange(loop.step.extent).reshape(-1, *[1] * (len(loop.step.axes) + 1))
    else:
        yield from (np.full((1, 1), t) for t in range(loop.step.extent))


class _Block:
    def __init__(
        self, plan: Plan, order: Order, memory: dict[Buffer, np.ndarray], lanes: range, row: range
    ) -> None:
        self.plan, self.order = plan, order
        self.shape = (len(lanes), len(row))
        self.coordinates = _coordinates(plan.lanes, lanes, 0) | _coordinates(plan.row, row, 1)
        self.arrays: dict[Value, np.ndarray] = {}
        self.memory = memory | {table: table.entries for table in plan.tables}
        self.bases: dict[Buffer, np.ndarray] = {}  # where each owner's temporary starts
        stored = {store.buffer for store in plan.stores}
        for buffer in filter(stored.__contains__, (*plan.local_buffers, *plan.shared_buffers)):
            owners = self.shape if isinstance(buffer, LocalBuffer) else (len(lanes), 1)
            points = np.arange(math.prod(owners)).reshape(owners)
            self.bases[buffer] = points * buffer.size
            self.memory[buffer] = np.empty(points.size * buffer.size, buffer.dtype)
        self.inside: dict[Axis, list[Value]] = {loop.step: [] for loop in plan.loops}
        self.ends: dict[Loop, list[AfterLoop]] = {loop: [] for loop in plan.loops}
        for value in plan.values if plan.loops else ():
            for step in steps_in(value.axes):
                self.inside[step].append(value)
            if isinstance(value, AfterLoop):
                self.ends[value.loop].append(value)
        self.finished: set[Loop] = set()

    def run(self) -> None:
        self.write(None, np.ones((1, 1), bool))

    def write(self, step: Step | None, active: np.ndarray) -> None:
        """The effects of one step, for the lanes that are still `active`."""
        effects = self.order.effects(step)
        for loop in effects.loops:
            if loop not in self.finished:
                self.evaluate(self.order.inputs(loop), active)
                self.run_loop(loop, active)
        self.evaluate([value for store in effects.stores for value in store.operands], active)
        for store in effects.stores:
            self.store(store, active)

    def run_loop(self, loop: Loop, active: np.ndarray) -> None:
        state, reads = [self.arrays[init] for init in loop.inits], self.order.reads(loop)
        children = [inner for inner in self.plan.loops if inner.step.parent is loop.step]
        for steps in _steps(loop):
            for value in self.inside[loop.step]:
                self.arrays.pop(value, None)
            self.finished.difference_update(children)
            self.coordinates[loop.step] = steps
            self.arrays.update(zip(loop.carries, state, strict=True))
            if loop.condition:
                self.evaluate([loop.condition], active)
                goes_on = active & self.arrays[loop.condition]
                if not goes_on.any():
                    break
                active = active if loop.may_overrun else goes_on
            self.evaluate(reads, active)
            self.write(loop.step, active)
            state = [
                np.where(active, self.arrays[new], old) if loop.condition else self.arrays[new]
                for new, old in zip(loop.nexts, state, strict=True)
            ]
        finals = dict(zip(loop.carries, state, strict=True))
        for end in self.ends[loop]:
            self.arrays[end] = finals[end.carry] if isinstance(end, Final) else _MOMENT
        self.finished.add(loop)

    def evaluate(self, roots: Iterable[Value], active: np.ndarray) -> None:
        for value in self.order.prerequisites(roots, lambda value: value not in self.arrays):
            if isinstance(value, AfterLoop):
                self.run_loop(value.loop, active)
            else:
                self.arrays[value] = self.compute(value)

    def compute(self, value: Value) -> np.ndarray:
        match value:
            case Const():
                return np.full((1, 1), value.scalar, value.dtype)
            case NonNegative():
                return self.affine(value.affine) >= 0
            case Index():
                return self.affine(value.affine).astype(value.dtype)
            case Load():
                return self.load(value)
            case Reduce():
                return self.reduce(value)
            case Published():
                return self.publish(value)
            case StepStart():
                return _MOMENT
        assert isinstance(value, Apply)
        return value.op.evaluate(value.dtype, *(self.arrays[a] for a in value.arguments))

    def load(self, load: Load) -> np.ndarray:
        inside = self.is_inside(load)
        offset = np.where(inside, self.address(load), 0)
        if isinstance(load.after, Published):
            array = self.arrays[load.after]
            leading: Sequence[np.ndarray] = np.indices(array.shape[:-1], sparse=True)
            loaded = array[(*(index[..., None] for index in leading), offset)]
        else:
            loaded = self.memory[load.buffer][offset]
        return np.where(inside, loaded, np.zeros((), load.dtype))

    def reduce(self, reduction: Reduce) -> np.ndarray:
        operand, row = self.arrays[reduction.operand], self.plan.row
        leading, count = operand.shape[:-1], extent_of(reduction.over)
        whole_rows = np.broadcast_to(operand, (*leading, self.shape[1]))
        if count == self.shape[1] and not isinstance(reduction, Prefix):
            return _combine(reduction.monoid, whole_rows, -1)
        grouped = whole_rows.reshape(*leading, -1, count, stride_in(row, reduction.over))
        if isinstance(reduction, Prefix):
            return _prefixes(reduction, grouped).reshape(whole_rows.shape)
        totals = _combine(reduction.monoid, grouped, -2)
        return np.broadcast_to(totals, grouped.shape).reshape(whole_rows.shape)

    def publish(self, published: Published) -> np.ndarray:
        """The array itself, in the place of the row. What is outside goes to one more element."""
        buffer = published.buffer
        parts = [
            np.broadcast_arrays(
                np.where(self.is_inside(store), self.affine(store.offset), buffer.size),
                self.arrays[store.value],
            )
            for store in published.stores
        ]
        leading = np.broadcast_shapes(*(offset.shape[:-1] for offset, _ in parts))
        array = np.zeros((*leading, buffer.size + 1), buffer.dtype)
        for part in parts:
            offset, value = (np.broadcast_to(x, (*leading, x.shape[-1])) for x in part)
            np.put_along_axis(array, offset, value, -1)
        return array

    def store(self, store: Store, active: np.ndarray) -> None:
        target, offset = self.memory[store.buffer], self.address(store)
        value = self.arrays[store.value]
        if isinstance(store, Partial):
            dimension = 1 if self.plan.split == self.plan.row else 0
            part = _combine(store.monoid, np.broadcast_to(value, self.shape), dimension)
            value = store.monoid.op.evaluate(part.dtype, target[offset], part)
        offset, value, active = np.broadcast_arrays(offset, value, active & self.is_inside(store))
        target[offset[active]] = value[active]

    def is_inside(self, access: Load | Store) -> np.ndarray:
        inside = np.ones((1, 1), bool)
        for guard in access.guards:
            inside = inside & (self.affine(guard) >= 0)
        return inside

    def address(self, access: Load | Store) -> np.ndarray:
        return self.affine(access.offset) + self.bases.get(access.buffer, 0)

    def affine(self, affine: Affine) -> np.ndarray:
        total = np.full((1, 1), affine.offset, np.int64)
        for atom, coefficient in affine.terms.items():
            total = total + self.atom(atom) * coefficient
        return total

    def atom(self, atom: Atom) -> np.ndarray:
        if isinstance(atom, Division):
            quotient, remainder = np.divmod(self.affine(atom.operand), atom.divisor)
            return quotient if isinstance(atom, Quotient) else remainder
        if isinstance(atom, Computed):
            return self.arrays[atom.value].astype(np.int64)
        assert isinstance(atom, Axis)
        return self.coordinates[atom]
