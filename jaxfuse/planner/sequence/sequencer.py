"""Puts kernels and XLA's operations in order."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.verifier import verify
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.sequence.launches import kernel_name, packed
from jaxfuse.planner.sequence.steps import KernelStep, ProgramStep, XlaStep
from jaxfuse.planner.sequence.succession import in_succession
from jaxfuse.planner.setting import Target

_FREE_VIEW = Refusal(Cause.FREE_VIEW)


def sequence(
    graph: Graph, partition: Partition, refusals: dict[Unit, Refusal], name: str, target: Target
) -> list[ProgramStep]:
    steps = _Sequencer(graph, partition, refusals, name, target).steps
    return list(in_succession(_in_program_order(steps, graph), target.gpu))


class _Sequencer:
    def __init__(
        self,
        graph: Graph,
        partition: Partition,
        refusals: dict[Unit, Refusal],
        name: str,
        target: Target,
    ) -> None:
        self.name, self.partition = name, partition
        self.steps: list[ProgramStep] = []
        self.ready: set[Var] = set()
        units = partition.units()
        self.stored = {wanted_from(var, None) for var in graph.outputs}
        self.stored.update(var for unit in units for var in unit.leaves)
        if target.may_fall_back:
            self.stored.update(_read_as_written(graph, self.stored))
        for _, same_level in itertools.groupby(units, key=lambda unit: unit.level):
            groups = []
            for unit in same_level:
                if unit.node and unit.node.refusal:
                    self._run_in_xla(unit.node.operands, _FREE_VIEW)
                    self._add(XlaStep(unit.node, unit.node.refusal))
                elif unit in refusals:
                    self._run_in_xla(self._needed_of(unit), refusals[unit])
                else:
                    groups.append(unit)
            plans = [(group, self._plan(group)) for group in groups]
            for launch in packed(
                [(group, plan) for group, plan in plans if plan.outputs], target.gpu
            ):
                self._add(self._kernel_step(launch))
        self._run_in_xla(graph.outputs, _FREE_VIEW)

    def _plan(self, group: Unit) -> Plan:
        """It stores nothing that XLA has already computed on the way to something else."""
        missing = self.stored.intersection(group.results).difference(self.ready)
        return self.partition.assembly(group).plan(missing)

    def _needed_of(self, group: Unit) -> Iterator[Var]:
        """XLA leaves no partial results: it computes the whole."""
        for task in group.tasks:
            if task.kind is Kind.PARTIAL:
                yield from task.node.outputs
            else:
                yield from (var for var in task.results if var in self.stored)

    def _add(self, step: ProgramStep) -> None:
        self.steps.append(step)
        self.ready.update(step.results)

    def _run_in_xla(self, arrays: Iterable[Var], refusal: Refusal) -> None:
        for node in list(producers(arrays, lambda node: node.operands, self.ready.__contains__)):
            self._add(XlaStep(node, refusal))

    def _kernel_step(self, launch: Sequence[tuple[Unit, Plan]]) -> KernelStep:
        plans = tuple(plan for _, plan in launch)
        kernel = Kernel(kernel_name(self.name, plans), plans)
        verify(kernel)
        var_of = {var.buffer: var for unit, _ in launch for var in (*unit.leaves, *unit.results)}
        nodes: dict[Node, None] = dict.fromkeys(n for unit, _ in launch for n in unit.nodes())
        return KernelStep(
            kernel,
            operands=tuple(var_of[buffer] for buffer in kernel.inputs),
            results=tuple(var_of[buffer] for buffer in kernel.outputs),
            nodes=tuple(nodes),
        )


def _read_as_written(graph: Graph, stored: set[Var]) -> list[Var]:
    """Results of loops that a later loop reads only through work that has moved in front of it.

    The later loop's XLA fallback runs as it was written, and so needs them.
    """
    operands = [var for node in graph.nodes if isinstance(node, LoopNode) for var in node.operands]
    at_hand = lambda var: var in stored or bool(var.node and var.node.refusal)
    ends = lambda var: at_hand(var) or isinstance(var.node, LoopNode)
    between = producers(operands, lambda node: node.operands, ends)
    sources = [*operands, *(var for node in between for var in node.operands)]
    return [var for var in sources if ends(var) and not at_hand(var)]


def _in_program_order(steps: Sequence[ProgramStep], graph: Graph) -> list[ProgramStep]:
    """As near to the user's order as they can be, since XLA schedules its memory from there."""
    position = {node: n for n, node in enumerate(graph.nodes)}
    # If XLA repeats a split, one piece can be made twice. Only the first is sure to be in time.
    maker = {var: n for n in reversed(range(len(steps))) for var in steps[n].results}
    needs = [{maker[var] for var in step.operands if var in maker} for step in steps]
    effects = [n for n, step in enumerate(steps) if _has_effects(step)]
    for earlier, later in itertools.pairwise(effects):
        needs[later].add(earlier)
    users: list[list[int]] = [[] for _ in steps]
    for n, needed in enumerate(needs):
        for other in needed:
            users[other].append(n)
    rank = [max(position[node] for node in step.nodes) for step in steps]
    ready, ordered = sorted((rank[n], n) for n, needed in enumerate(needs) if not needed), []
    while ready:
        _, n = heapq.heappop(ready)
        ordered.append(steps[n])
        for user in users[n]:
            needs[user].remove(n)
            if not needs[user]:
                heapq.heappush(ready, (rank[user], user))
    assert len(ordered) == len(steps), "steps wait for each other"
    return ordered


def _has_effects(step: ProgramStep) -> bool:
    return isinstance(step, XlaStep) and bool(step.node.eqn and step.node.eqn.effects)
