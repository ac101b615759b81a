"""Runs kernels in NumPy, a block of lanes at a time.

Every value is a matrix of lanes by row points, with extent 1 where it does not vary.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxfuse.ir.affine import Affine, Atom, Axis, Division, Quotient, Step
from jaxfuse.ir.plan import (
    Apply,
    Buffer,
    Computed,
    Const,
    Final,
    Index,
    Kernel,
    Load,
    Loop,
    Monoid,
    NonNegative,
    Partial,
    Plan,
    Reduce,
    Store,
    Value,
    extent_of,
    innermost_step,
    postorder,
)

BLOCK_ELEMENTS = 1 << 22  # over all the values of a plan, which bounds the extra memory
FEWEST_POINTS = 1024  # of a block, below which NumPy's time goes into its calls


def run_kernel(kernel: Kernel, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    memory = {b: np.reshape(x, -1) for b, x in zip(kernel.inputs, operands, strict=True)}
    memory |= {buffer: np.empty(buffer.size, buffer.dtype) for buffer in kernel.outputs}
    for plan in kernel.plans:
        for store in plan.stores:
            if isinstance(store, Partial):
                memory[store.buffer][:] = store.monoid.identity.scalar
        points = max(FEWEST_POINTS, BLOCK_ELEMENTS // len(plan.values))
        row = extent_of(plan.row)
        row_blocks = _blocks(row, row if plan.reductions or plan.loops else points)
        for lanes in _blocks(extent_of(plan.lanes), max(1, points // row)):
            for row_points in row_blocks:
                _Block(plan, memory, lanes, row_points).run()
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


class _Block:
    def __init__(
        self, plan: Plan, memory: dict[Buffer, np.ndarray], lanes: range, row: range
    ) -> None:
        self.plan, self.memory = plan, memory
        self.shape = (len(lanes), len(row))
        self.coordinates = _coordinates(plan.lanes, lanes, 0) | _coordinates(plan.row, row, 1)
        self.arrays: dict[Value, np.ndarray] = {}

    def run(self) -> None:
        self.run_body(None, (), np.ones((1, 1), bool))

    def run_body(self, step: Step | None, nexts: Sequence[Value], active: np.ndarray) -> None:
        """One pass over what lives directly in a loop, for the lanes that are still `active`."""
        for loop in self.plan.loops:
            if loop.step.parent is step and any(loop.step in s.axes for s in self.plan.stores):
                self.run_loop(loop, active)
        stores = [store for store in self.plan.stores if innermost_step(store.axes) is step]
        # All loads come before any store, as a loop may read the buffer that it updates.
        self.evaluate([*nexts, *(value for store in stores for value in store.operands)], active)
        for store in stores:
            self.store(store, active)

    def run_loop(self, loop: Loop, active: np.ndarray) -> None:
        self.evaluate(loop.inits, active)
        state = [self.arrays[init] for init in loop.inits]
        inside = [value for value in self.plan.values if loop.step in value.axes]
        for t in range(loop.step.extent):
            for value in inside:
                self.arrays.pop(value, None)
            self.coordinates[loop.step] = np.full((1, 1), t)
            self.arrays.update(zip(loop.carries, state, strict=True))
            if loop.condition:
                self.evaluate([loop.condition], active)
                active = active & self.arrays[loop.condition]
                if not active.any():
                    break
            self.run_body(loop.step, loop.nexts, active)
            state = [
                np.where(active, self.arrays[new], old) if loop.condition else self.arrays[new]
                for new, old in zip(loop.nexts, state, strict=True)
            ]
        finals = dict(zip(loop.carries, state, strict=True))
        for value in self.plan.values:
            if isinstance(value, Final) and value.loop is loop:
                self.arrays[value] = finals[value.carry]

    def evaluate(self, roots: Iterable[Value], active: np.ndarray) -> None:
        for value in postorder(roots, lambda v: v not in self.arrays and not isinstance(v, Final)):
            if value in self.arrays:
                continue
            if isinstance(value, Final):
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
                inside = np.ones((1, 1), bool)
                for guard in value.guards:
                    inside = inside & (self.affine(guard) >= 0)
                loaded = self.memory[value.buffer][np.where(inside, self.affine(value.offset), 0)]
                return np.where(inside, loaded, np.zeros((), value.dtype))
            case Reduce():
                operand = self.arrays[value.operand]
                whole_rows = np.broadcast_to(operand, (len(operand), self.shape[1]))
                return _combine(value.monoid, whole_rows, 1)
        assert isinstance(value, Apply)
        return value.op.evaluate(value.dtype, *(self.arrays[a] for a in value.arguments))

    def store(self, store: Store, active: np.ndarray) -> None:
        target, offset = self.memory[store.buffer], self.affine(store.offset)
        value = self.arrays[store.value]
        if isinstance(store, Partial):
            dimension = 1 if self.plan.split == self.plan.row else 0
            part = _combine(store.monoid, np.broadcast_to(value, self.shape), dimension)
            value = store.monoid.op.evaluate(part.dtype, target[offset], part)
        offset, value, active = np.broadcast_arrays(offset, value, active)
        target[offset[active]] = value[active]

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
