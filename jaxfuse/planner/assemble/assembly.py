"""Builds tasks into one plan. A task that does not fit raises, and leaves the plan as it was.

Building is the test of legality. A task may use what the plan has already computed only at the
very position where it was computed, as any other element belongs to another thread.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain

from jaxfuse.ir.affine import (
    ZERO,
    Axis,
    Position,
    along,
    bounds_checks,
    flatten,
    reshaped,
    unflatten,
)
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import (
    Monoid,
    Partial,
    Store,
    Value,
    axes_of,
    extent_of,
    needs_its_own_end,
    steps_in,
)
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.loops import LoopBuilder
from jaxfuse.planner.assemble.tasks import Kind, Task
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.mapping import MappedLoop
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.evaluator import Evaluator, Misfit, foreign
from jaxfuse.planner.rules.reductions import Accumulate, Reduction
from jaxfuse.planner.rules.table import Asking
from jaxfuse.planner.rules.views import joined_dimension, mirrored, strides_of

MOST_PIECES = 16  # of concatenations that one thread computes side by side
MOST_SUMMED_COLUMNS = 8192  # columns that the threads of one block can keep running sums of


def assemble(
    tasks: Sequence[Task], in_memory: Callable[[Var], bool], limit: int | None = None
) -> "Assembly":
    """Assemble the tasks, again if a thread had better compute all pieces of a concatenation."""
    assembly = Assembly(tasks, in_memory, limit=limit)
    while pieces := assembly.better_pieces():
        assembly = Assembly(tasks, in_memory, pieces, limit)
    return assembly


class Assembly:
    """`pieces` cuts dimensions of the domain into equal parts, whose points one thread takes."""

    def __init__(
        self,
        tasks: Sequence[Task],
        in_memory: Callable[[Var], bool],
        pieces: dict[int, int] | None = None,
        limit: int | None = None,
    ) -> None:
        self.tasks: list[Task] = []
        self.evaluator = Evaluator(in_memory, limit)
        self.in_memory, self.pieces = in_memory, pieces or {}
        self.placed: dict[Var, list[Position]] = {}
        self.stores: dict[Var, list[Store]] = {}
        self.reduced: frozenset[Axis] = frozenset()
        self.split: frozenset[Axis] = frozenset()
        self.partials: int | None = None  # that each split reduction leaves
        self.loop: LoopBuilder | None = None
        self.leader = next((task for task in tasks if task.kind is not Kind.MAP), tasks[0])
        if isinstance(loop := self.leader.node, MappedLoop):
            self.dims = [*loop.mapping.lanes, *loop.mapping.row]
            self.reduced = frozenset(loop.mapping.row)
            self.evaluator.embeds_constants = True
        else:
            shape = self.leader.swept.shape
            self.dims = [Axis(n // self.pieces.get(d, 1)) for d, n in enumerate(shape)]
        self.axes = tuple(axis for axis in self.dims if axis.extent > 1)
        for task in tasks:
            self.add(task)

    def add(self, task: Task) -> None:
        if task.kind is Kind.MAP:
            positions = self._place(task.swept)
            self._hold(task.swept, {at: self.evaluator.compute(task.swept, at) for at in positions})
        elif isinstance(task.node, MappedLoop):
            self._add_loop(task.node)
        else:
            self._add_reduction(task)
        self.tasks.append(task)

    def plan(self, stored: Collection[Var]) -> Plan:
        stores = [store for var, some in self.stores.items() if var in stored for store in some]
        is_split = any(isinstance(store, Partial) for store in stores)
        in_row = self.reduced or (self.split if is_split else frozenset())
        return Plan(
            lanes=tuple(axis for axis in self.axes if axis not in in_row),
            row=tuple(axis for axis in self.axes if axis in in_row),
            stores=(*(self.loop.stores if self.loop else ()), *stores),
            loops=self.loop.loops if self.loop else (),
            split=tuple(axis for axis in self.axes if is_split and axis in self.split),
            team=self.loop.mapping.team.form if self.loop and self.reduced else None,
        )

    def better_pieces(self) -> dict[int, int] | None:
        """More `pieces`, if then some concatenation needs no choice between them at run time."""
        if self.leader.kind is not Kind.MAP or any(t.kind is not Kind.MAP for t in self.tasks):
            return None
        while self.evaluator.joins:
            join, position = self.evaluator.joins.pop()
            d, count = joined_dimension(join), len(join.inputs)
            axis, equal = position[d].atom, len({piece.shape for piece in join.inputs}) == 1
            if equal and axis in self.dims and 1 < count <= MOST_PIECES // len(self._corners):
                dim = self.dims.index(axis)
                if dim not in self.pieces and self.dims[dim].extent == join.output.shape[d]:
                    return {**self.pieces, dim: count}
        return None

    def _hold(self, var: Var, elements: dict[Position, Value]) -> None:
        # A position does not show the step of a loop that has only one.
        stores = [
            Store(var.buffer, at, value, axes_of(at) | steps_in(value.axes))
            for at, value in elements.items()
        ]
        if self.loop and needs_its_own_end(stores, chain(self.loop.stores, *self.stores.values())):
            raise Misfit("a step would need the state after the last step")
        self.evaluator.known.update(((var, at), value) for at, value in elements.items())
        if self.in_memory(var):
            self.evaluator.held.setdefault(var, foreign)
        self.placed[var], self.stores[var] = list(elements), stores

    def _add_loop(self, loop: MappedLoop) -> None:
        if self.tasks:
            raise Misfit("a loop starts a kernel of its own")
        self.loop = LoopBuilder(loop, self.evaluator)
        for var, elements in self.loop.results():
            self._hold(var, elements)
        self.evaluator.limit = (
            self.evaluator.limit or self.evaluator.effort + limits.EPILOGUE_VALUES
        )

    def _add_reduction(self, task: Task) -> None:
        if self.loop or self.pieces or task.size != extent_of(self.axes):
            raise Misfit("the reduction is over another domain")
        reduction, values = Reduction(task.node), self.evaluator.values
        (position,) = self._place(task.swept)
        dims = (0,) if task.kind is Kind.FINISH else reduction.dims
        kept = tuple(c for d, c in enumerate(position) if d not in dims)
        term = tuple(position[d] for d in dims)
        over, result, is_split = axes_of(term), task.results[0], task.kind is Kind.PARTIAL
        if over & axes_of(kept) or not self._allows(over, is_split):
            raise Misfit("the reduction is over other axes")
        if is_split and self.partials not in (None, result.shape[0]):
            raise Misfit("the reduction is split into another number of partial results")
        element = self.evaluator.value(task.swept, position)

        def across(monoid: Monoid, own: Value) -> Value:
            return values.reduce(monoid, own, over) if over else own

        def along_the_row(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            yield from ()
            return across(monoid, accumulate(None, [element], term))

        if is_split:
            own, at = reduction.term(values, [element], term), (ZERO, *kept)
            partial = Partial(result.buffer, at, own, axes_of(at), reduction.monoid(values))
            self.stores[result], self.evaluator.held[result] = [partial], foreign
            self.split, self.partials = over, result.shape[0]
            return
        if task.kind is Kind.FINISH:
            total = reduction.finish(values, across(reduction.monoid(values), element))
        else:
            total = self.evaluator.run(reduction.result(values, along_the_row))
        self._hold(result, {kept: total})
        self.reduced = over

    def _allows(self, over: frozenset[Axis], is_split: bool) -> bool:
        """All reductions are over one row. Beside them, split ones can only be over all lanes."""
        if over != ((self.split if is_split else self.reduced) or over):
            return False
        row, split = (self.reduced, over) if is_split else (over, self.split)
        if not row or not split:
            return True
        fits_a_block = self.axes[-1] in row and extent_of(row) <= MOST_SUMMED_COLUMNS
        return fits_a_block and split == set(self.axes) - row

    # ---- Which elements of an array a thread computes ----

    @cached_property
    def _corners(self) -> list[Position]:
        choices = [
            [along(axis) + piece * axis.extent for piece in range(self.pieces.get(d, 1))]
            for d, axis in enumerate(self.dims)
        ]
        return list(itertools.product(*choices))

    def _place(self, var: Var) -> list[Position]:
        if (inherited := self._inherited(var)) is not None:
            if any(c.weight > limits.PLACED_WEIGHT for at in inherited for c in at):
                raise Misfit("its elements have been shuffled too often to follow")
            return inherited
        shape = [axis.extent * self.pieces.get(d, 1) for d, axis in enumerate(self.dims)]
        if var.size == extent_of(self.axes) * len(self._corners):
            return [reshaped(corner, shape, var.shape) for corner in self._corners]
        lanes = [axis for axis in self.axes if axis not in self.reduced]
        if self.reduced and var.size == extent_of(lanes):
            offset = flatten([along(axis) for axis in lanes], [axis.extent for axis in lanes])
            return [unflatten(offset, var.shape)]
        raise Misfit("the array has another size")

    def _inherited(self, var: Var) -> list[Position] | None:
        """Follow an array that is already placed to `var`, through views that keep its elements."""
        reached_from: dict[Var, Var | None] = {var: None}
        stack = [var]
        while stack:
            source = stack.pop()
            if source in self.placed:
                positions = self.placed[source]
                while (result := reached_from[source]) and result.node:
                    positions = [_forward(result.node, source, at) for at in positions]
                    source = result
                return positions
            node = source.node
            if node and (source is var or not self.in_memory(source)):
                kept = node.inputs if self.loop and _crops(node) else _kept_whole(node)
                fresh = [v for v in kept if v not in reached_from]
                reached_from |= dict.fromkeys(fresh, source)
                stack += fresh
        return None


def _kept_whole(node: Node) -> list[Var]:
    """The inputs whose elements correspond one to one to those of the result."""
    moves = node.refusal is None and node.kind in ("transpose", "rev", "duplicate")
    one_to_one = moves or family_of(node) in (Family.ARITHMETIC, Family.RESHAPE)
    return [var for var in node.inputs if one_to_one and var.size == node.output.size]


def _crops(node: Node) -> bool:
    """Whether it only cuts off some padding at the end. The stores' guards then drop that."""
    if node.kind != "slice" or node.refusal or any(node.params["start_indices"]):
        return False
    is_dense = all(stride == 1 for stride in strides_of(node))
    return is_dense and 2 * node.output.size > node.inputs[0].size


def _forward(node: Node, source: Var, position: Position) -> Position:
    if node.kind == "slice":
        return position
    if node.kind == "transpose":
        return tuple(position[d] for d in node.params["permutation"])
    if node.kind == "rev":
        return mirrored(node, position)
    before, after = ([n for n in var.shape if n > 1] for var in (source, node.output))
    if before != after and bounds_checks(position, source.shape):
        raise Misfit("a slot past the end of its dimension would become an element")
    return reshaped(position, source.shape, node.output.shape)
