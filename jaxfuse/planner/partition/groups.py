"""Merges tasks into groups, each of which becomes one plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jaxfuse.ir.gpu import WORD, Gpu
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.assembly import Assembly, assemble
from jaxfuse.planner.assemble.tasks import Kind, Task
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.partition.inlining import is_worth_inlining
from jaxfuse.planner.partition.materialize import Materialization
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.rules.evaluator import Misfit


@dataclass(eq=False, repr=False)
class Unit:
    """A group of tasks or one node of XLA's: a vertex of the graph that must stay acyclic."""

    position: int  # in the original program, of its first part
    tasks: list[Task] = field(default_factory=list)
    node: Node | None = None
    leaves: set[Var] = field(default_factory=set)
    needs: set[Unit] = field(default_factory=set)
    users: set[Unit] = field(default_factory=set)
    level: int = 0  # above that of all it needs, so units of one level are independent
    assembly: Assembly | None = None
    rebuilt: int = 0  # values that have been made anew, to inline other groups into this one

    @property
    def results(self) -> list[Var]:
        return [var for task in self.tasks for var in task.results]

    @property
    def size(self) -> int:
        return max(task.size for task in self.tasks)

    def nodes(self) -> list[Node]:
        """Every node that a group computes, inlined or not."""
        finished = {task.node for task in self.tasks if task.kind is Kind.FINISH}
        roots = [var for task in self.tasks for var in task.node.outputs]
        leaves = self.leaves.difference(roots)
        return list(
            producers(roots, lambda n: () if n in finished else n.inputs, leaves.__contains__)
        )

    def has(self, *kinds: Kind) -> bool:
        return any(task.kind in kinds for task in self.tasks)

    def can_share_launch(self, gpu: Gpu) -> bool:
        """For a small reduction a launch saved counts for more than a tuned block."""
        is_small = gpu.memory_us(WORD * self.size) <= gpu.launch_us or self.has(Kind.FINISH)
        return not self.has(Kind.LOOP) and (is_small or not self.has(Kind.REDUCE))


class Partition:
    """Greedy, in program order: a task joins the groups that it shares the most bytes with."""

    def __init__(self, arrays: Materialization, gpu: Gpu) -> None:
        self.arrays, self.gpu = arrays, gpu
        self.owner: dict[Var, Unit] = {}
        self._position: dict[Task, int] = {}
        self._units: set[Unit] = set()
        self._readers: dict[Var, list[Task]] = {}
        self._last_effect: list[Unit] = []
        for position, item in enumerate(arrays.work):
            if isinstance(item, Task):
                self._add_task(item, position)
            else:
                self._add_node(item, position)
        for unit in reversed(self.units()):
            self._inline_if_cheaper(unit)

    def units(self) -> list[Unit]:
        """In an order that they can run in."""
        return sorted(self._units, key=lambda unit: (unit.level, unit.position))

    def assembly(self, unit: Unit) -> Assembly:
        if unit.assembly is None:
            unit.assembly = assemble(unit.tasks, self.arrays.is_in_memory)
        return unit.assembly

    def is_optional(self, var: Var) -> bool:
        """Whether it is in memory by choice, and XLA might compute it where it is read."""
        tasks = self.owner[var].tasks if var in self.owner else ()
        is_map = any(task.kind is Kind.MAP and var in task.results for task in tasks)
        return is_map and var not in self.arrays.wanted

    def _values(self, group: Unit) -> int:
        return self.assembly(group).evaluator.values.weight

    def _connect(self, unit: Unit, results: Iterable[Var], after: Sequence[Unit] = ()) -> None:
        unit.needs = {*after, *(self.owner[var] for var in unit.leaves if var in self.owner)}
        unit.level = max((needed.level + 1 for needed in unit.needs), default=0)
        for needed in unit.needs:
            needed.users.add(unit)
        self.owner.update(dict.fromkeys(results, unit))
        self._units.add(unit)

    def _add_node(self, node: Node, position: int) -> None:
        unit = Unit(position, node=node, leaves={wanted_from(var, node) for var in node.inputs})
        self._connect(unit, node.outputs, self._last_effect if node.eqn.effects else ())
        if node.eqn.effects:
            self._last_effect = [unit]

    def _add_task(self, task: Task, position: int) -> None:
        self._position[task] = position
        unit = Unit(position, [task], leaves=set(task.leaves))
        self._connect(unit, task.results)
        if task.kind not in (Kind.LOOP, Kind.FINISH):
            for partner in self._partners(task):
                other, unit = self.owner[partner], self.owner[task.results[0]]
                if other is not unit and other.tasks and _might_fit(other, unit, partner):
                    self._merge(other, unit)
        for leaf in task.leaves:
            self._readers[leaf] = [*self._readers.get(leaf, [])[-3:], task]

    def _partners(self, task: Task) -> list[Var]:
        """Results of the task's producers, then of others that read what it reads. Large first."""

        def rank(var: Var) -> tuple[int, int]:
            return -var.nbytes, -self.owner[var].position

        produced = sorted((var for var in task.leaves if var in self.owner), key=rank)
        # Over pairs or gathered rows, even the largest array is small. Its readers share work.
        largest = min(task.size, max((var.size for var in task.leaves), default=0))
        shared = [var for var in task.leaves if 2 * var.size >= largest > 1]
        siblings = {reader for var in shared for reader in self._readers.get(var, ())}
        recent = sorted(siblings, key=lambda sibling: -self._position[sibling])[:8]
        return [*produced, *(s.results[0] for s in recent if s.size == task.size)]

    def _merge(self, group: Unit, other: Unit) -> None:
        written = self.arrays.wanted.intersection(group.results)
        if len(group.leaves | other.leaves) + len(written) > limits.PLAN_BUFFERS:
            return
        values = self._values(group) + (self._values(other) if other.assembly else 0)
        # If the row is too long to hold, each reduction may compute all that is before it again.
        sweeps = 1 + sum(task.kind is Kind.REDUCE for task in (*group.tasks, *other.tasks))
        is_too_large = values > limits.PLAN_VALUES or values * sweeps > 4 * limits.PLAN_VALUES
        if (is_too_large and not group.has(Kind.LOOP)) or _has_detour(group, other):
            return
        tasks = sorted([*group.tasks, *other.tasks], key=self._position.__getitem__)
        assembly = self._extended(group, other)
        # A loop sets its own domain, so a task that does not fit it would not in a new plan either.
        if assembly is None and not (group.has(Kind.LOOP) and len(other.tasks) == 1):
            assembly = _attempt(tasks, self.arrays.is_in_memory)
        if assembly:
            group.assembly = assembly
            self._absorb(group, other, tasks)

    def _extended(self, group: Unit, newcomer: Unit) -> Assembly | None:
        """Add a new task to what is already built, which keeps planning linear."""
        if len(newcomer.tasks) > 1:
            return None
        assembly = self.assembly(group)
        try:
            assembly.add(newcomer.tasks[0])
        except Misfit:
            return None
        if assembly.better_pieces() is None:
            return assembly
        return _attempt(assembly.tasks, self.arrays.is_in_memory) or assembly

    def _absorb(self, group: Unit, other: Unit, tasks: list[Task]) -> None:
        self._units.remove(other)
        self.owner.update(dict.fromkeys(other.results, group))
        group.tasks, group.position = tasks, min(group.position, other.position)
        group.leaves = (group.leaves | other.leaves).difference(group.results, other.results)
        for neighbours in [*(u.users for u in other.needs), *(u.needs for u in other.users)]:
            neighbours.discard(other)
            neighbours.add(group)
        for own, others in ((group.needs, other.needs), (group.users, other.users)):
            own |= others
            own -= {group, other}
        group.level = max((needed.level + 1 for needed in group.needs), default=0)
        stack = [group]
        while stack:
            unit = stack.pop()
            for user in unit.users:
                if user.level <= unit.level:
                    user.level = unit.level + 1
                    stack.append(user)

    def _inline_if_cheaper(self, unit: Unit) -> None:
        """Inline the arrays that one group alone uses, unless it would then compute far more."""
        if not unit.tasks or len(unit.users) != 1:
            return
        (user,) = unit.users
        if not all(task.optional or self._is_internal(task, user) for task in unit.tasks):
            return
        if not user.tasks or len(unit.leaves | user.leaves) > limits.PLAN_BUFFERS:
            return
        values = self._values(unit) + self._values(user)
        if values > limits.PLAN_VALUES or user.rebuilt > limits.PLAN_VALUES:
            return
        user.rebuilt += values
        producer, consumer = (self.assembly(u).plan(u.results) for u in (unit, user))
        inlined = self.arrays.in_memory.intersection(unit.results)
        self.arrays.in_memory -= inlined
        merged = _attempt(user.tasks, self.arrays.is_in_memory, 2 * limits.PLAN_VALUES)
        if merged and is_worth_inlining(producer, consumer, merged.plan(user.results), self.gpu):
            user.assembly = merged
            self._absorb(user, unit, user.tasks)
        else:
            self.arrays.in_memory |= inlined

    def _is_internal(self, task: Task, user: Unit) -> bool:
        """Whether it is elementwise work that only its own group reads, as a variance's mean is.

        Why it was to be stored then no longer holds: nothing outside repeats it or ties with it.
        """
        var = task.results[0]
        return task.kind is Kind.MAP and var not in user.leaves and var not in self.arrays.wanted


def _attempt(
    tasks: Sequence[Task], in_memory: Callable[[Var], bool], limit: int | None = None
) -> Assembly | None:
    try:
        return assemble(tasks, in_memory, limit)
    except Misfit:
        return None


def _might_fit(group: Unit, newcomer: Unit, link: Var) -> bool:
    """A quick look at sizes, to spare the attempts that cannot work or would save nothing."""
    if group.has(Kind.FINISH, Kind.LOOP):
        only_maps = all(task.kind is Kind.MAP for task in newcomer.tasks)
        return only_maps and (link.size == newcomer.size or group.has(Kind.LOOP))
    if newcomer.has(Kind.FINISH, Kind.LOOP):
        return False
    if _must_not_write(group, newcomer) or _must_not_write(newcomer, group):
        return False
    if link.size == 1 < group.size == newcomer.size:
        return newcomer.tasks[0].kind is Kind.MAP
    per_row = group.has(Kind.REDUCE) and not newcomer.has(Kind.REDUCE, Kind.PARTIAL)
    return group.size == newcomer.size or (per_row and link.size == newcomer.size)


def _must_not_write(reader: Unit, writer: Unit) -> bool:
    sizes = {task.size for task in reader.tasks if task.only_reads}
    if reader.has(Kind.REDUCE) and any(task.transposes for task in writer.tasks):
        return True  # threads along a row cannot be neighbours both where it is read and written
    return any(task.kind is Kind.MAP and task.size in sizes for task in writer.tasks)


def _has_detour(a: Unit, b: Unit) -> bool:
    """Whether one needs the other by way of a third unit, which would have to run in between."""
    early, late = sorted((a, b), key=lambda unit: unit.level)
    levels = range(early.level + 1, late.level)
    if not levels:
        return False
    # Either search gives the answer, and one of them is often far shorter than the other.
    backward = _search(late, early, levels, lambda unit: unit.needs)
    forward = _search(early, late, levels, lambda unit: unit.users)
    return any(any(found) for found in zip(backward, forward, strict=False))


def _search(
    start: Unit, goal: Unit, levels: range, neighbours: Callable[[Unit], set[Unit]]
) -> Iterator[bool]:
    """For each edge that it follows through units of these levels, whether it has met the goal."""
    stack, seen = [start], set()
    while stack:
        unit = stack.pop()
        for neighbour in neighbours(unit):
            yield neighbour is goal and unit is not start
            if neighbour.level in levels and neighbour not in seen:
                seen.add(neighbour)
                stack.append(neighbour)
