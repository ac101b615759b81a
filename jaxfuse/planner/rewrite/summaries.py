"""Sinks the reductions over lanes that a scan only returns.

The cotangent of an `xs` that lanes share is a sum over the lanes for each step. No later step needs
it, so the loop can stack the terms instead. The sum, and all that follows from it, is then computed
for all steps at once, after the loop. Terms that no carry has a part in need not even be stacked.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import jax
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.analyse import rounding
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.read import support
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rules.reductions import Reduction, terms_of


def sink_summaries(extent: int, scope: Rewriter, loop: LoopNode) -> None:
    """Those along a dimension of at least this extent, if their terms are not too many to stack."""
    sums = (node for node in _spare(loop) if terms_of(node))
    _sink([n.output for n in sums if max(Reduction(n).extents) >= extent], scope, loop)


def merges_in(loop: LoopNode) -> list[Var]:
    """The reshapes that merge dimensions on the way to the `ys`, and so tie heads to one team."""
    carried, rank = carried_in(loop), lambda var: sum(extent > 1 for extent in var.shape)
    reshapes = (node for node in _spare(loop) if node.kind == "reshape" and node.output in carried)
    return [node.output for node in reshapes if rank(node.output) < rank(node.inputs[0])]


def sink_merges(scope: Rewriter, loop: LoopNode) -> None:
    _sink(merges_in(loop), scope, loop)


def recompute_ys(elements: Iterable[Var], scope: Rewriter, loop: LoopNode) -> None:
    """Those of these `ys` that no carry has a part in are computed after the loop instead."""
    carried = carried_in(loop)
    _sink([var for var in elements if var not in carried], scope, loop)


def stacked(element: Var, loop: LoopNode) -> Stacked:
    """A new one of a scan's `ys`."""
    whole = compat.trace_like(loop.eqn, partial(_repeated, loop), [element.aval]).out_avals[0]
    return Stacked(element, support.var_of(whole))


def _spare(loop: LoopNode) -> list[Node]:
    """The nodes that no later step needs."""
    needed = set(loop.makers([*(carry.next for carry in loop.carries), *_pinned(loop)]))
    return [] if loop.is_map else [n for n in loop.body if n.kind != "step" and n not in needed]


def carried_in(loop: LoopNode) -> set[Var]:
    """The arrays that only the loop itself can compute."""
    state = [*loop.state, *_pinned(loop)]
    return computed_from((node for node in loop.body if node.kind != "step"), state)


def _pinned(loop: LoopNode) -> list[Var]:
    """The results of the nodes that cannot leave, whatever they depend on."""
    nodes = (node for node in loop.body if isinstance(node, LoopNode) or node.kind == kinds.TRAP)
    return [var for node in nodes for var in node.outputs]


def _sink(first: Iterable[Var], scope: Rewriter, loop: LoopNode) -> None:
    summaries = _Summaries(loop, first)
    if summaries.sunk and summaries.fit_memory():
        summaries.sink(scope)
    else:
        scope.keep(loop)


class _Summaries:
    def __init__(self, loop: LoopNode, first: Iterable[Var]) -> None:
        """The `first` arrays leave the loop, and so do the `ys` that follow from them."""
        self.loop = loop
        self.xs = loop.xs
        self.late, self.carried = computed_from(_spare(loop), first), carried_in(loop)
        self.sunk = [y for y in loop.ys if y.element in self.late]
        self.kept = [y for y in loop.ys if y.element not in self.late]
        self.at_hand = self.xs | {y.element: y.whole for y in self.kept}
        if any(map(rounding.compares, loop.makers(y.element for y in self.sunk))):
            # A copy could round otherwise than the loop does, and its maximum then match nothing.
            staying = loop.makers(
                [*(y.element for y in self.kept), *(c.next for c in loop.carries)]
            )
            self.carried.update(node.output for node in staying if rounding.rounds(node))
        self.moved = list(
            producers((y.element for y in self.sunk), lambda n: n.inputs, self._stays)
        )
        inputs = dict.fromkeys(var for node in self.moved for var in node.inputs)
        unstacked = self.carried - self.at_hand.keys()
        self.terms = [var for var in inputs if self._stays(var) and var in unstacked]

    def _stays(self, var: Var) -> bool:
        in_loop = var in self.carried and var not in self.late and not _only_grows(var)
        return in_loop or var in self.at_hand or var not in self.loop.defined

    def fit_memory(self) -> bool:
        """All that newly goes through memory must be no more than the loop's `xs` and `ys`."""
        stored: Collection[Var] = {*self.at_hand, *(y.element for y in self.sunk)}
        changing = computed_from(self.moved, [*self.xs, *self.carried, *self.late])
        new = set(self.terms)
        for node in self.moved:
            if node.kind in kinds.MATRIX_PRODUCTS:  # nothing is fused into it
                new.update(changing.intersection([*node.inputs, node.output]))
        # The rest is fused into the reductions, but it must not be huge in case some of it is not.
        made = changing.intersection(var for node in self.moved for var in node.outputs)
        is_huge = max((var.size for var in made), default=0) > sum(var.size for var in stored)
        needed = sum(var.nbytes for var in new.difference(stored))
        return not is_huge and needed <= sum(var.nbytes for var in stored)

    def sink(self, scope: Rewriter) -> None:
        loop = self.loop
        added = [stacked(var, loop) for var in self.terms]
        scope.add_loop(loop, loop.body, ys=[*self.kept, *added])
        wholes = {var: scope.now(whole) for var, whole in self.at_hand.items()}
        wholes |= {y.element: scope.now(y.whole) for y in added}
        same = for_all_steps(scope, self.moved, wholes)
        for y in self.sunk:
            if y.element not in wholes:
                element = same.get(y.element, y.element)
                (wholes[y.element],) = scope.call(loop.eqn, partial(_repeated, loop), [element])
            scope.replaced[y.whole] = wholes[y.element]


def for_all_steps(scope: Rewriter, nodes: Iterable[Node], wholes: dict[Var, Var]) -> dict[Var, Var]:
    """Adds nodes of a step outside its scan. `wholes` has the stacked arrays, and gets more.

    Gives the copies of those that are the same on all steps.
    """
    same: dict[Var, Var] = {}
    for node in nodes:
        axes = tuple(0 if var in wholes else None for var in node.inputs)
        function: Callable[..., list[Array]] = partial(_compute, node)
        if maps := 0 in axes:
            function = jax.vmap(function, axes)
        inputs = [wholes.get(var) or same.get(var, var) for var in node.inputs]
        for var, copy in zip(node.outputs, scope.call(node.eqn, function, inputs), strict=True):
            copy.is_named |= var.is_named
            (wholes if maps else same)[var] = copy
    return same


def _repeated(loop: LoopNode, element: Array) -> list[Array]:
    return [lax.broadcast(element, (loop.control.length or 0,))]


def _only_grows(var: Var) -> bool:
    """Whether it is a wider copy of another array, which takes less memory to stack."""
    node = var.node
    widens = node is not None and node.kind in ("convert_element_type", "broadcast_in_dim")
    return node is not None and widens and node.inputs[0].nbytes < var.nbytes


def _compute(node: Node, *operands: Array) -> list[Array]:
    return compat.rebind(node.eqn, operands)
