"""Leaves a group to XLA where a kernel would lose.

A kernel is a fusion barrier: XLA fuses nothing across it and passes its operands row-major. Each
rule here names a neighbour that XLA would have done better with than a separate kernel can.
"""

from collections.abc import Iterable, Iterator, Mapping

from jaxfuse.ir.gpu import WORD, Gpu
from jaxfuse.planner.assemble.tasks import Kind
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rules import MOVES, RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES
from jaxfuse.planner.setting import Setting, Target

SCALAR_SIZE = 2  # elements: a scalar, or the words of a key
EPILOGUE_COST = 3  # of any one op that a matrix product's own kernel can add: scale, bias, relu

# What XLA fuses with elementwise neighbours, beyond the kinds that jaxfuse has rules for.
_XLA_MERGES = frozenset({
    "reduce", "reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min",
    "select_and_scatter_add", "igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta",
    "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp",
})  # fmt: skip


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
    stack = [unit for unit, found in refusals.items() if found.cause is Cause.NEAR_CONVOLUTION]
    near_convolution = set(stack)
    while stack:
        unit = stack.pop()
        for other in (*unit.needs, *unit.users):
            if other.tasks and not other.has(Kind.LOOP) and other not in near_convolution:
                refusals[other] = refusals[unit]
                near_convolution.add(other)
                stack.append(other)
    for unit in groups:
        for task in unit.tasks:
            if task.kind is Kind.FINISH and (first := partition.owner[task.swept]) in refusals:
                refusals[unit] = refusals[first]
    return refusals


class _Judge:
    def __init__(self, graph: Graph, setting: Setting, gpu: Gpu) -> None:
        self.gpu = gpu
        self.stands_alone = not setting.is_body and not any(
            node.refusal and any(var.size for var in node.outputs) for node in graph.nodes
        )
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
        if merging := next((n for n in before if _xla_merges(n) and n.kind not in UPDATES), None):
            return Refusal(Cause.MERGES_WITH_PRODUCER, eqn=merging.eqn)
        if unit.has(Kind.REDUCE, Kind.PARTIAL):
            return None
        causes = (refusals[u].cause if u in refusals else None for u in unit.users if u.tasks)
        only_xla_uses = self.outputs.isdisjoint(results) and all(
            cause is Cause.MERGES_WITH_CONSUMER for cause in causes
        )
        if after and only_xla_uses and all(map(_xla_merges, after)):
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


def _xla_merges(node: Node) -> bool:
    if node.kind in kinds.MATRIX_PRODUCTS or not any(var.size for var in node.outputs):
        return False
    return node.kind in _XLA_MERGES or (node.kind in RULES and not kinds.is_random(node.kind))
