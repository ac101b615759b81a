"""Decides which arrays are worth a place in memory. Each gets a task; the rest are inlined."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jaxfuse.ir.code_size import op_size
from jaxfuse.ir.gpu import VECTOR_WORDS, WORD, Gpu
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.assemble.tasks import Kind, Task
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.mapping.mapping import MappedLoop, OperandUse
from jaxfuse.planner.partition.split_reductions import has_ragged_columns, needs_tiles, partials_for
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.rules import MOVES, RULES, Family, family_of
from jaxfuse.planner.rules.reductions import Reduction

CLEAR_GAIN = 6  # times what a launch costs, since repeated work often hides behind the loads
FEWEST_REPEATED = 16  # instructions for an element, below which repeating it is rarely worse
CHEAP_DOUBT = 4  # times the usual gain, for a cheaper array of all pairs to be stored
TRIVIAL_CODE = 8  # of an array that is always inlined into a loop: a cast or two


@dataclass(frozen=True)
class _Window:
    """The part of an array in memory that is read by way of one slice, or all of it."""

    leaf: Var
    size: float
    through: Var | None = None


class _Part(NamedTuple):
    """One op of a cone, or a view with all that is behind it."""

    var: Var
    cost: int
    code_size: int


@dataclass(frozen=True)
class _Cone:
    """All that is inlined into an array. What two views reach counts twice, as they may shift."""

    parts: frozenset[_Part]
    windows: frozenset[_Window]
    splits: int = 1  # how often an index can come to stand in the position of a load

    @cached_property
    def cost(self) -> int:
        return sum(part.cost for part in self.parts)

    @cached_property
    def code_size(self) -> int:
        return sum(part.code_size for part in self.parts)

    @cached_property
    def reads(self) -> dict[Var, float]:
        """How many elements of each leaf: all of `x`, for `x[0::2] * x[1::2]`."""
        sizes: dict[Var, float] = {}
        for window in self.windows:
            sizes[window.leaf] = min(sizes.get(window.leaf, 0) + window.size, window.leaf.size)
        return sizes

    @property
    def leaves(self) -> frozenset[Var]:
        return frozenset(self.reads)

    def is_of_pairs(self, var: Var) -> bool:
        """Whether `var` dwarfs all that it is computed from."""
        return all(4 * leaf.size <= var.size for leaf in self.leaves)

    def collapsed(self, var: Var, times: int = 1) -> "_Cone":
        """Into one part: `var` reads it so many times, at positions that no other shares."""
        return replace(self, parts=_parts(var, self.cost * times, self.code_size * times))

    def sliced(self, whole: Var, part: Var) -> "_Cone":
        share = part.size / whole.size
        windows = (_Window(leaf, share * size, part) for leaf, size in self.reads.items())
        return replace(self, windows=frozenset(windows))

    def traffic(self, var: Var) -> float:
        """The bytes read to recompute all of `var`."""
        sizes = {leaf: max(size, min(leaf.size, var.size)) for leaf, size in self.reads.items()}
        return sum(size * leaf.dtype.itemsize for leaf, size in sizes.items())


class Materialization:
    """`work` lists the tasks and XLA's nodes in order. Tasks load the arrays in `in_memory`.

    The `pinned` arrays are among those, whatever they cost.
    """

    def __init__(self, graph: Graph, gpu: Gpu, pinned: Collection[Var] = ()) -> None:
        roots = [*graph.outputs, *(v for n in graph.nodes if n.refusal for v in n.inputs)]
        live = set(producers(roots, lambda node: node.inputs, lambda _: False))
        nodes = [node for node in graph.nodes if node in live or node.refusal]
        self.wanted = {wanted_from(var, None) for var in graph.outputs}
        self.wanted |= {wanted_from(v, node) for node in nodes if node.refusal for v in node.inputs}
        self.work: list[Task | Node] = []
        self.in_memory: set[Var] = set()
        self.gpu, self._pinned = gpu, pinned
        self._cones: dict[Var, _Cone] = {}
        self._reads: Counter[Var] = Counter()  # elements asked for, a broadcast asking only once
        self._spread: Counter[Var] = Counter()  # the same with every broadcast multiplied out
        self._broadcast_later: set[Var] = set()
        # The most code that an array may add to a loop's kernel, at each place that reads it.
        self._allowance: dict[Var, float] = {}
        for node in reversed(nodes):
            if isinstance(node, MappedLoop):
                self._count_loop_demands(node)
            elif node.refusal is None:
                self._count_demands(node)
        for node in nodes:
            self._visit(node)

    def is_in_memory(self, var: Var) -> bool:
        return var.node is None or var.node.refusal is not None or var in self.in_memory

    def _count_demands(self, node: Node) -> None:
        family, out = family_of(node), node.outputs
        for var in dict.fromkeys(node.inputs):
            if family in MOVES:
                self._allow(var, min(self._allowance.get(o, math.inf) for o in out))
                share = min(1.0, var.size / sum(o.size for o in out))
                reads = int(share * sum(self._reads[o] + o.size * (o in self.wanted) for o in out))
                spread = sum(self._spread[o] + o.size * (o in self.wanted) for o in out)
                spread = int(spread * share) if node.kind in kinds.JOINS else spread
                spread //= _sharing_an_index(node) if var is not node.inputs[0] else 1
            elif node.kind == "convert_element_type" and out[0].nbytes > var.nbytes:
                reads, spread = var.size, max(var.size, self._spread[out[0]])  # store the narrower
            else:
                reads, spread = var.size, max(var.size, out[0].size)
            self._demand(var, reads, spread)
            # A broadcast sliver, such as an edge, says nothing of the array that it is from.
            broadcast = sum(o.size for o in out if o in self._broadcast_later)
            if family in (*MOVES, Family.ARITHMETIC) and 4 * broadcast > var.size:
                self._broadcast_later.add(var)

    def _count_loop_demands(self, loop: MappedLoop) -> None:
        # A loop with few lanes leaves the GPU idle, and waits as long as one that fills it.
        lanes = max(
            extent_of(loop.mapping.lanes), self.gpu.filling_blocks * self.gpu.tuning.low_occupancy
        )
        tuning = self.gpu.tuning
        computed = sum(not self.is_in_memory(var) for var in loop.inputs)
        share = (tuning.code_budget - tuning.loop_code_budget) // max(computed, 1)
        for var in loop.inputs:
            use = loop.operand_uses.get(var, OperandUse())
            self._demand(var, var.size, max(var.size, 0 if loop.is_map else lanes * use.reads))
            self._allow(var, max(min(share, limits.CONE_COST) // max(use.copies, 1), TRIVIAL_CODE))

    def _demand(self, var: Var, reads: int, spread: int) -> None:
        self._reads[var] += reads
        self._spread[var] += spread
        if spread >= 4 * reads > 0:
            self._broadcast_later.add(var)

    def _allow(self, var: Var, size: float) -> None:
        self._allowance[var] = min(size, self._allowance.get(var, size))

    def _visit(self, node: Node) -> None:
        if node.refusal is not None:
            self.work.append(node)
            return
        inputs = [self._cone(var) for var in node.inputs]
        windows = frozenset().union(*(cone.windows for cone in inputs))
        leaves = frozenset(window.leaf for window in windows)
        if isinstance(node, MappedLoop):
            self._add(Task(Kind.LOOP, node, node.outputs, leaves))
            return
        own = _parts(node.outputs[0], RULES[node.kind].cost(node), _code_size(node))
        splits = _splits(node) * max((c.splits for c in inputs), default=1)
        cone = _Cone(own.union(*(cone.parts for cone in inputs)), windows, splits)
        if family_of(node) is Family.REDUCTION:
            reduction = Reduction(node)
            cone = cone.collapsed(node.output, reduction.length)
            if not _is_unrolled(reduction, cone):
                self._add_reduction(reduction, leaves)
                return
        whole = max(node.inputs, key=lambda var: var.size, default=node.output)
        for var in node.outputs:
            is_slice = family_of(node) in MOVES and var.size < whole.size
            seen = cone if family_of(node) is Family.ARITHMETIC else cone.collapsed(var)
            self._cones[var] = seen.sliced(whole, var) if is_slice else seen
            self._decide(var, node, self._cones[var])

    def _cone(self, var: Var) -> _Cone:
        if var.constant is not None:
            return _Cone(frozenset(), frozenset())
        if self.is_in_memory(var):
            return _Cone(frozenset(), frozenset([_Window(var, var.size)]))
        return self._cones[var]

    def _add(self, task: Task) -> None:
        self.work.append(task)
        self.in_memory.update(task.results)

    def _add_reduction(self, reduction: Reduction, leaves: frozenset[Var]) -> None:
        node, count = reduction.node, partials_for(reduction, leaves, self.gpu)
        if count == 1:
            optional = reduction.length <= limits.INLINED_TERMS and node.output not in self.wanted
            only_reads = has_ragged_columns(reduction, self.gpu)
            self._add(Task(Kind.REDUCE, node, node.outputs, leaves, optional, only_reads))
            return
        partials = Var((count, *node.output.shape), reduction.accumulator, partials_of=node.output)
        self._add(Task(Kind.PARTIAL, node, (partials,), leaves))
        self._add(Task(Kind.FINISH, node, node.outputs, frozenset([partials])))

    def _decide(self, var: Var, node: Node, cone: _Cone) -> None:
        wanted, broadcast = var in self.wanted, var in self._broadcast_later
        too_large = cone.cost > limits.CONE_COST or len(cone.leaves) > limits.CONE_LEAVES
        too_large = too_large or cone.splits > limits.CONE_SPLITS
        is_literal = not cone.leaves and cone.cost <= FEWEST_REPEATED  # as `eye(3)` is, unrolled
        bloats_a_loop = cone.code_size > self._allowance.get(var, math.inf) and not is_literal
        firm = var in self._pinned or bloats_a_loop or self._repeats_costly_work(var, cone)
        traffic = cone.traffic(var)
        if wanted:
            loaded = firm or too_large or (not broadcast and traffic >= var.nbytes)
        else:
            # To store and load it, less what computing it again would read.
            moved = max(WORD, 2 * var.dtype.itemsize - traffic / max(var.size, 1))
            is_slow = self.gpu.compute_us(cone.cost) > self.gpu.memory_us(moved)
            costly = is_slow or traffic >= 2 * var.nbytes
            shared = self._reads[var] > var.size and not broadcast and costly
            loaded = (
                too_large or bloats_a_loop or (family_of(node) not in MOVES and (firm or shared))
            )
        if wanted or loaded:
            optional, tiled = not (wanted or firm), needs_tiles(var, self.gpu)
            self.work.append(Task(Kind.MAP, node, (var,), cone.leaves, optional, transposes=tiled))
        if loaded:
            self.in_memory.add(var)

    def _repeats_costly_work(self, var: Var, cone: _Cone) -> bool:
        # Neighbouring points belong to one thread, which computes what they share only once.
        cost = cone.cost if var.shape and var.shape[-1] > 1 else cone.cost // 4
        spread = self._spread[var]
        is_cheap, repeating_us = cost < FEWEST_REPEATED, self.gpu.compute_us(spread * cost)
        saves_loads = cone.leaves and cone.is_of_pairs(var) and var.size > self.gpu.cached_words
        if spread < 4 * self._reads[var] or (is_cheap and not saves_loads):
            return False
        storing_us = max(CLEAR_GAIN * self.gpu.launch_us, self.gpu.memory_us(2 * var.nbytes))
        return repeating_us >= storing_us * (CHEAP_DOUBT if is_cheap else 1)


def _parts(var: Var, cost: int, code_size: int) -> frozenset[_Part]:
    """None for what is free, so that the limit on a cone's cost also bounds its parts."""
    return frozenset([_Part(var, cost, code_size)] if cost or code_size else [])


def _is_unrolled(reduction: Reduction, cone: _Cone) -> bool:
    """True of a short one over all pairs, such as a distance, whose result dwarfs its sources."""
    short = reduction.length <= limits.INLINED_TERMS and cone.cost <= limits.CONE_COST
    return short and cone.is_of_pairs(reduction.node.output)


def _sharing_an_index(node: Node) -> int:
    """How many elements of a gathered row a thread takes together, and so finds only once."""
    sizes = node.params["slice_sizes"] if node.kind == "gather" else ()
    return math.gcd(math.prod(sizes[-1:]), VECTOR_WORDS)


def _code_size(node: Node) -> int:
    if node.kind not in OPS:
        return RULES[node.kind].cost(node)
    return op_size(OPS[node.kind], *(var.dtype for var in (*node.inputs, *node.outputs)))


def _splits(node: Node) -> int:
    """Into how many coordinates a reshape cuts an index. Each holds a copy of it."""
    if node.kind != "reshape":
        return 1
    before, after = ([n for n in var.shape if n > 1] for var in (node.inputs[0], node.output))
    for end in (0, -1):
        while before and before[end] == after[end]:
            del before[end], after[end]
    return max(len(before), 1)
