"""Leaves a group to XLA where a kernel would lose.

A kernel is a fusion barrier: XLA fuses nothing across it and passes its operands row-major. Each
rule here names a neighbour that XLA would have done better with than a separate kernel can.
"""

from collections.abc import Container, Iterable, Iterator, Mapping

from jaxfuse.ir.gpu import WORD, Gpu
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.partition.balance import Balance, Scales
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.partition.neighbours import is_fusible
from jaxfuse.planner.partition.ties import connected, ties_of, with_tied_groups
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rules import MOVES, RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES
from jaxfuse.planner.setting import Setting, Target

SCALAR_SIZE = 2  # elements: a scalar, or the words of a key
NOISE = 0.015  # of the host's time for a call: the most that a long race of equals differs by
EPILOGUE_COST = 3  # of any one op that a matrix product's own kernel can add: scale, bias, relu


def left_to_xla(
    graph: Graph, partition: Partition, setting: Setting, target: Target
) -> dict[Unit, Refusal]:
    """The groups that should not become kernels, each with the reason."""
    judge = _Judge(graph, setting, target.gpu)
    groups = [unit for unit in partition.units() if unit.tasks and not unit.has(Kind.LOOP)]
    judged = [unit for unit in groups if not unit.has(Kind.FINISH)]  # which follow their first half
    refusals: dict[Unit, Refusal] = {}
    for unit in reversed(judged):  # what XLA keeps of its users counts as XLA's
        if found := judge.objection(unit, refusals) or target.refusal:
            refusals[unit] = found
    near_convolution = [u for u, found in refusals.items() if found.cause is Cause.NEAR_CONVOLUTION]
    refusals |= dict.fromkeys(_laid_out_with(near_convolution), Refusal(Cause.NEAR_CONVOLUTION))
    for unit in groups:
        for task in unit.tasks:
            if task.kind is Kind.FINISH and (first := partition.owner[task.swept]) in refusals:
                refusals[unit] = refusals[first]
    if target.weighs_profit and judge.has_xla_work:
        refusals = with_tied_groups(graph, partition, refusals)
        refusals |= _estimated_losses(graph, partition, refusals, setting, target.gpu)
    return refusals


def _laid_out_with(groups: list[Unit]) -> set[Unit]:
    """A layout spreads to a group's neighbours, and to all readers of what XLA makes for it."""
    stack, found = list(groups), set(groups)
    while stack:
        group = stack.pop()
        shared = {var for var in _large(group.leaves, group) if var.node and var.node.refusal}
        siblings = (
            u for need in group.needs for u in need.users if not shared.isdisjoint(u.leaves)
        )
        for other in (*group.needs, *group.users, *siblings):
            if other.tasks and not other.has(Kind.LOOP) and other not in found:
                found.add(other)
                stack.append(other)
    return found


def _estimated_losses(
    graph: Graph, partition: Partition, in_xla: Mapping[Unit, Refusal], setting: Setting, gpu: Gpu
) -> dict[Unit, Refusal]:
    scales, refusals = Scales(graph, partition, in_xla.keys(), gpu), dict[Unit, Refusal]()
    # If the GPU waits for the host, a pass more or less does not show, nor do a few launches.
    # The first island may overdraw: its kernel may be what makes a CUDA graph of a short program.
    is_brief = not setting.is_body and scales.program_us() < gpu.call_us
    spare_launches = NOISE * gpu.call_us / gpu.host_launch_us if is_brief else 0
    for island in _islands(graph, partition, in_xla):
        if any(map(_needs_no_estimate, island)):
            continue
        if (balance := scales.balance(island)).saved_us >= balance.lost_us:
            continue
        if spare_launches > 0:
            spare_launches -= balance.launches
        else:
            refusals |= dict.fromkeys(island, _refusal_for(balance))
    return refusals


def _needs_no_estimate(group: Unit) -> bool:
    """What has moved out of a loop was ranked with it. Of a user's op XLA has only a reference."""
    is_beside_a_loop = any(other.has(Kind.LOOP) for other in (*group.needs, *group.users))
    return is_beside_a_loop or any(node.kind == kinds.CUSTOM_OP for node in group.nodes())


def _islands(graph: Graph, partition: Partition, in_xla: Container[Unit]) -> Iterator[list[Unit]]:
    """Groups that stay or go together: XLA would not cut their work where they do."""
    links = {
        group: ties for group, ties in ties_of(graph, partition).items() if group not in in_xla
    }
    optional = {var for group in links for var in group.results if partition.is_optional(var)}
    for group, ties in links.items():
        ties += optional.intersection([*group.leaves, *group.results])
        ties += (node for node in group.nodes() if _is_bulk_of(group, node))
    return connected(links)


def _is_bulk_of(group: Unit, node: Node) -> bool:
    """If XLA computed that for another group, both would pay for it."""
    return family_of(node) is Family.ARITHMETIC and 4 * node.output.size >= group.size > 1


def _refusal_for(balance: Balance) -> Refusal:
    worst = max(balance.barriers, key=lambda barrier: barrier.us, default=None)
    if worst and worst.us > balance.overhead_us:
        return Refusal(Cause.BARRIER, eqn=worst.node.eqn)
    return Refusal(Cause.NO_GAIN)


class _Judge:
    def __init__(self, graph: Graph, setting: Setting, gpu: Gpu) -> None:
        self.gpu = gpu
        self.has_xla_work = any(
            node.refusal and any(var.size for var in node.outputs) for node in graph.nodes
        )
        self.stands_alone = not (setting.is_body or self.has_xla_work)
        self.outputs = {wanted_from(var, None) for var in graph.outputs}
        self.per_step = {graph.inputs[i] for i in setting.sliced}
        self.per_step |= {wanted_from(graph.outputs[i], None) for i in setting.stacked}
        self.carries = {
            graph.inputs[i]: graph.outputs[o] for i, o in setting.reusable if o is not None
        }
        self.xla_users: dict[Var, list[Node]] = {}
        for node in graph.nodes:
            for var in node.inputs if node.refusal else ():
                self.xla_users.setdefault(wanted_from(var, node), []).append(node)

    def objection(self, unit: Unit, refusals: Mapping[Unit, Refusal]) -> Refusal | None:
        nodes, results = unit.nodes(), unit.results
        only_moves = all(family_of(node) in MOVES for node in nodes)
        if only_moves and not unit.leaves:
            return Refusal(Cause.CONSTANT)
        if self.stands_alone:
            return None
        if only_moves or not unit.leaves:
            return Refusal(Cause.ONLY_MOVES)
        if all(var.size <= SCALAR_SIZE for var in (*unit.leaves, *results)):
            return Refusal(Cause.FEW_SCALARS)
        if self.per_step.intersection([*unit.leaves, *results]):
            return Refusal(Cause.SLICED_BY_LOOP)
        # Each point costs about what reading a word does.
        is_short = self.gpu.memory_us(WORD * unit.size) <= 2 * self.gpu.xla_step_us
        if is_short and self._sweeps_its_own_carry(unit):
            return Refusal(Cause.COPIES_CARRY)
        before = [var.node for var in _large(unit.leaves, unit) if var.node and var.node.refusal]
        after = [node for var in results for node in self.xla_users.get(var, ())]
        if any(node.kind == kinds.CONVOLUTION for node in (*before, *after)):
            return Refusal(Cause.NEAR_CONVOLUTION)
        if merging := next((n for n in before if is_fusible(n) and n.kind not in UPDATES), None):
            return Refusal(Cause.MERGES_WITH_PRODUCER, eqn=merging.eqn)
        if unit.has(Kind.REDUCE, Kind.PARTIAL):
            return None
        causes = (refusals[u].cause if u in refusals else None for u in unit.users if u.tasks)
        only_xla_uses = self.outputs.isdisjoint(results) and all(
            cause is Cause.MERGES_WITH_CONSUMER for cause in causes
        )
        if after and only_xla_uses and all(map(is_fusible, after)):
            return Refusal(Cause.MERGES_WITH_CONSUMER, eqn=after[0].eqn)
        simple = all(_suits_an_epilogue(node, unit.size) for node in nodes)
        if simple and any(node.kind in kinds.MATRIX_PRODUCTS for node in (*before, *after)):
            return Refusal(Cause.EPILOGUE)
        return None

    def _sweeps_its_own_carry(self, unit: Unit) -> bool:
        """A reduction cannot write over a carry that other threads are still reading."""
        read = (carry for carry in unit.leaves if carry in self.carries and carry.size < unit.size)
        replaced = (wanted_from(self.carries[carry], None) for carry in read)
        return unit.has(Kind.REDUCE) and not set(unit.results).isdisjoint(replaced)


def _suits_an_epilogue(node: Node, size: int) -> bool:
    """Work on arrays far smaller than `size` is done beforehand, and so is a reciprocal."""
    costly = wanted_from(node.inputs[1], node) if node.kind == "div" else node.output
    cheap = RULES[node.kind].cost(node) <= EPILOGUE_COST and family_of(node) is not Family.REDUCTION
    return cheap or 4 * costly.size < size


def _large(arrays: Iterable[Var], unit: Unit) -> Iterator[Var]:
    size = unit.size
    return (
        var
        for var in sorted(arrays, key=lambda v: (v.shape, v.node.kind if v.node else ""))
        if 4 * var.size >= size
    )
