"""Picks the inner loops to unroll wholly: those whose steps, as constants, simplify their bodies.

The stages of a Runge-Kutta step are such a scan. By its step it reads tables, picks among
registers, or indexes a small local array, which becomes registers if all its indices are known.
"""

from collections.abc import Iterable, Iterator

from jaxfuse.ir.affine import Affine, Axis, Division, Step
from jaxfuse.ir.code_size import code_size
from jaxfuse.ir.dtypes import is_exact
from jaxfuse.ir.gpu import WORD, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Apply, Buffer, Computed, Const, Index, Load, Store, Table, Value

Steps = frozenset[Step]


def unrolled_loops(plan: Plan, gpu: Gpu) -> Steps:
    tuning = gpu.tuning
    inner = (loop for loop in plan.loops if loop.step.parent and not loop.condition)
    scans = [loop.step for loop in inner if not (loop.is_phase or loop.reduces)]
    if not (short := [step for step in scans if step.extent <= tuning.short_scan]):
        return frozenset()
    constants = _Constants(plan)
    folding = *(select.arguments[0] for select in plan.selects), *filter(_is_entry, plan.loads)
    arrays = [
        steps
        for buffer, steps in constants.local_arrays()
        if buffer.nbytes <= tuning.state_registers * WORD
    ]
    useful = frozenset[Step]().union(*filter(None, map(constants.after.get, folding)), *arrays)
    chosen: Steps = frozenset()

    def take(steps: Steps) -> Steps:
        fits = unrolled_size(plan, chosen | steps) <= tuning.unrolled_code
        return chosen | steps if fits else chosen

    for step in sorted(short, key=lambda step: -len(step.axes)):  # from the innermost out
        if step in useful:
            chosen = take(frozenset([step]))
    for steps in arrays:  # the phases that fill or read the arrays of those scans
        if steps & chosen and steps.intersection(scans) <= chosen:
            chosen = take(steps)
    return chosen


def unrolled_size(plan: Plan, steps: Steps) -> int:
    """Of the code for one lane and one step of each loop that is left."""
    copies = {frozenset[Axis]([step]): step.extent for step in steps}
    return code_size(plan).unrolled(copies)


class _Constants:
    """`after` has the values that unrolling can make constants, with the loops that it takes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.after: dict[Value, Steps | None] = {}
        counted = (loop for loop in plan.loops if not loop.condition)
        self._steps = {loop.step for loop in counted if loop.step.parent or loop.is_phase}
        for value in plan.values:
            if isinstance(value, Const | Index) or _is_entry(value):
                self.after[value] = self._of(value.affines)
            elif isinstance(value, Apply) and is_exact(value.dtype):
                self.after[value] = _joined(map(self.after.get, value.arguments))

    def local_arrays(self) -> Iterator[tuple[Buffer, Steps]]:
        """Those that unrolling can leave with no computed index."""
        indices: dict[Buffer, list[Affine]] = {buffer: [] for buffer in self.plan.local_buffers}
        accesses: tuple[Load | Store, ...] = (*self.plan.loads, *self.plan.stores)
        for access in accesses:
            indices.get(access.buffer, []).extend(access.affines)
        for buffer, affines in indices.items():
            if steps := self._of(affines):
                yield buffer, steps

    def _of(self, affines: Iterable[Affine]) -> Steps | None:
        found: list[Steps | None] = []
        for atom in (atom for affine in affines for part in affine.parts() for atom in part.terms):
            if isinstance(atom, Computed):
                found.append(self.after.get(atom.value))
            elif isinstance(atom, Step) and atom in self._steps:
                found.append(frozenset([atom]))
            elif not isinstance(atom, Division):
                return None
        return _joined(found)


def _is_entry(value: Value) -> bool:
    return isinstance(value, Load) and isinstance(value.buffer, Table)


def _joined(parts: Iterable[Steps | None]) -> Steps | None:
    whole: Steps = frozenset()
    for part in parts:
        if part is None:
            return None
        whole |= part
    return whole
