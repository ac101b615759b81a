"""What kernels save over XLA's fusions, and what they cost as barriers, in microseconds.

XLA is at the memory limit on one pass over some arrays, so a kernel earns its place with the
passes, the launches or the arithmetic that it saves. A close call on large arrays goes to XLA.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.assemble.tasks import Kind, Task
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.partition.neighbours import PERHAPS, SURELY, Neighbours
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.rules.reductions import Reduction

SHARED_ARITHMETIC = 0.3  # of a kernel's instructions: what XLA executes on top, a point at a time
MARGIN = 0.07  # of a kernel's time, for all that the estimates miss
XLA_ROW = 16_384  # elements, up to which XLA has one kernel for the softmax or the norm of an array


@dataclass(frozen=True)
class Barrier:
    """A pass that XLA makes over an array for `node`, only because a kernel has that array."""

    us: float
    node: Node
    launches: float  # that it is sure to add


@dataclass(frozen=True)
class Balance:
    saved_us: float
    overhead_us: float
    barriers: Sequence[Barrier]
    launches: float  # of the kernels, and for their barriers

    @property
    def lost_us(self) -> float:
        return self.overhead_us + sum(barrier.us for barrier in self.barriers)


class Scales:
    """Weighs the groups of one partition. Those `in_xla` are XLA's already."""

    def __init__(self, graph: Graph, partition: Partition, in_xla: Set[Unit], gpu: Gpu) -> None:
        self._partition, self._in_xla, self._gpu = partition, in_xla, gpu
        self._units = partition.units()
        self._neighbours = Neighbours((node for node in graph.nodes if node.refusal), gpu)
        self._outputs = {wanted_from(var, None) for var in graph.outputs}
        self._stored = self._outputs.union(*(unit.leaves for unit in self._units))
        self._packed = Counter(unit.level for unit in self._units if self._is_packed(unit))

    def program_us(self) -> float:
        """The least that all of it takes the GPU."""
        nbytes = sum(self._traffic(unit) for unit in self._units)
        products = sum(product.arithmetic_us for product in self._neighbours.products.values())
        return len(self._units) * self._gpu.launch_us + self._gpu.memory_us(nbytes) + products

    def balance(self, island: Sequence[Unit]) -> Balance:
        barriers = [x for group in island for x in (*self._before(group), *self._after(group))]
        saved_us, overhead_us = sum(map(self._saved, island)), sum(map(self._overhead, island))
        launches = sum(map(self._launches, island)) + sum(x.launches for x in barriers)
        return Balance(saved_us, overhead_us, barriers, launches)

    def _saved(self, group: Unit) -> float:
        gpu = self._gpu
        if group.has(Kind.FINISH):  # XLA splits such a reduction too
            return 0
        passes = self._xla_passes(group)
        us = (len(passes) - self._launches(group)) * gpu.launch_us
        if len(passes) > 1:
            us += gpu.memory_us(max(sum(map(self._pass_traffic, passes)) - self._traffic(group), 0))
        return us + SHARED_ARITHMETIC * self._past_launch(self._compute_us(group))

    def _overhead(self, group: Unit) -> float:
        gpu = self._gpu
        own = max(gpu.memory_us(self._traffic(group)), self._compute_us(group))
        return self._launches(group) * gpu.host_launch_us + MARGIN * self._past_launch(own)

    def _launches(self, group: Unit) -> float:
        return 1 / self._packed[group.level] if self._is_packed(group) else 1

    def _is_packed(self, unit: Unit) -> bool:
        """As the updates of many arrays are. Work that others read, XLA may launch with those."""
        is_last = bool(unit.tasks) and not unit.users and unit not in self._in_xla
        return is_last and unit.can_share_launch(self._gpu)

    def _compute_us(self, group: Unit) -> float:
        return self._gpu.compute_us(self._partition.assembly(group).plan(group.results).work)

    def _traffic(self, unit: Unit) -> int:
        results = unit.node.outputs if unit.node else self._stored.intersection(unit.results)
        return _bytes_read(unit.leaves, unit.size if unit.tasks else None) + _bytes_read(results)

    def _pass_traffic(self, tasks: Sequence[Task]) -> int:
        results = {var for task in tasks for var in task.results}
        leaves = {var for task in tasks for var in task.leaves} - results
        # What only this pass reads of its own results stays in registers.
        kept = self._stored.intersection(results)
        return _bytes_read(leaves, max(task.size for task in tasks)) + _bytes_read(kept)

    def _xla_passes(self, group: Unit) -> list[list[Task]]:
        """The group's tasks by XLA's kernels. Each reduction ends one, with those beside it."""
        depth: dict[Var, int] = {}
        sweeps: dict[tuple[int, int | None], list[Task]] = {}
        for task in group.tasks:
            level = max((depth.get(var, 0) for var in task.leaves), default=0)
            reduces = task.kind is not Kind.MAP
            depth.update(dict.fromkeys(task.results, level + reduces))
            if 4 * task.size >= group.size:
                results = task.node.output.size if reduces else None
                sweeps.setdefault((level, results), []).append(task)
        for level, results in list(sweeps):
            if results is not None:
                sweeps[level, results] += sweeps.pop((level, None), [])
        passes = list(sweeps.values())
        return [group.tasks] if self._normalizes_one_array(group, passes) else passes

    def _normalizes_one_array(self, group: Unit, passes: Sequence[Sequence[Task]]) -> bool:
        reductions = [Reduction(task.node) for task in group.tasks if task.kind is not Kind.MAP]
        along_rows = all(
            each.dims == (len(each.operand.shape) - 1,) and each.length <= XLA_ROW
            for each in reductions
        )
        large = [var for var in group.leaves if 4 * var.size >= group.size]
        is_chain = len(reductions) == len(passes) - 1  # a mean beside a mean square is none
        results = self._stored.intersection(group.results)
        return along_rows and is_chain and len(large) == len(results) == 1

    def _before(self, group: Unit) -> Iterator[Barrier]:
        reduces = group.has(Kind.REDUCE, Kind.PARTIAL)
        for var in sorted(group.leaves - self._outputs, key=lambda var: var.nbytes):
            maker = self._partition.owner.get(var)
            if not (maker and var.node):
                continue
            if maker.node:
                chance = self._neighbours.fuses_consumer(maker.node, reduces)
            else:
                chance = PERHAPS * (maker in self._in_xla and self._partition.is_optional(var))
            readers = sum(var in user.leaves for user in maker.users)  # which share the blame
            yield self._barrier(var, var.node, chance, 1 / readers)

    def _after(self, group: Unit) -> Iterator[Barrier]:
        for task in group.tasks:
            var = task.results[0]
            readers = [user for user in group.users if var in user.leaves]
            nodes = sorted(filter(None, (user.node for user in readers)), key=lambda n: n.kind)
            if self._partition.is_optional(var) and not self._in_xla.isdisjoint(readers):
                yield self._barrier(var, task.node, PERHAPS)
            if task.kind is not Kind.MAP or not nodes:
                continue
            reads_more = _bytes_read(task.leaves, task.size) > 1.25 * var.nbytes
            chances = [
                self._neighbours.fuses_producer(node, number, reads_more)
                for node in nodes
                for number, operand in enumerate(node.inputs)
                if wanted_from(operand, node) is var
            ]
            # If it is stored for others in any case, XLA would only have read it once less.
            is_stored = len(nodes) < len(readers) or var in self._outputs or not min(chances)
            yield self._barrier(var, nodes[0], max(chances), 1 / (1 + is_stored))

    def _barrier(self, var: Var, node: Node, chance: float, share: float = 1) -> Barrier:
        """A tiny product that takes more work in is slower by about the launch that it saves."""
        us = self._gpu.memory_us(2 * var.nbytes)
        if chance == SURELY:
            return Barrier(share * (self._gpu.launch_us + us), node, launches=share)
        return Barrier(share * chance * self._past_launch(us), node, launches=0)

    def _past_launch(self, us: float) -> float:
        return max(us - self._gpu.launch_us, 0)


def _bytes_read(arrays: Iterable[Var], points: int | None = None) -> int:
    """A kernel of so many `points` reads no more than that of a larger table."""
    return sum(min(var.size, points or var.size) * var.dtype.itemsize for var in arrays)
