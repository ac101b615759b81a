"""What becomes of each dimension of a loop's state: whether it is batch, reduced or exchanged.

Dimensions that the state flows through unchanged are united into classes. The flow is not described
a second time: each node's own rule is asked for a generic element, and what it asks back is read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from jaxfuse.ir.affine import Axis, along
from jaxfuse.ir.values import NonNegative, postorder
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.analyse.slices import Slices
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules import RULES, Family, family_of
from jaxfuse.planner.rules.probe import asked_by
from jaxfuse.planner.rules.reductions import Reduction
from jaxfuse.planner.rules.running import Running
from jaxfuse.planner.rules.table import Element
from jaxfuse.planner.rules.values import Values


class Role(Enum):
    BATCH = auto()  # its elements never meet: each can be a problem of its own
    REDUCED = auto()  # they meet only in reductions, as in `h / h.sum()`
    EXCHANGED = auto()  # they read each other, as in `roll(h, 1)`
    STREAMED = auto()  # the time of an inner scan, whose `ys` go to the outer ones a step at a time


@dataclass(frozen=True, eq=False)
class Dimension:
    """A class of dimensions. Each role but the first keeps its cause."""

    extent: int
    exchanged_by: Node | None = None
    reduced_by: tuple[Node, ...] = ()
    time_of: LoopNode | None = None

    @property
    def role(self) -> Role:
        if self.time_of:
            return Role.STREAMED
        if self.exchanged_by:
            return Role.EXCHANGED
        return Role.REDUCED if self.reduced_by else Role.BATCH


Dimensions = Mapping[Var, Mapping[int, Dimension]]
"""For each array, those of its dimensions that state flows along."""


def dimensions_in(loop: LoopNode, slices: Mapping[Carried, Slices], votes: Set[Node]) -> Dimensions:
    """The reductions that are taken for `votes` reduce no dimension."""
    flow = _Flow(votes)
    flow.visit(loop)
    for carry, found in slices.items():
        for update in found.updates:
            flow.keep_whole(carry, update)
    flow.exchange_repeats()
    flow.settle_streams(loop)
    return flow.frozen()


@dataclass(eq=False)
class _Class:
    extent: int
    exchanged_by: Node | None = None
    reduced_by: list[Node] = field(default_factory=list)
    times_of: list[LoopNode] = field(default_factory=list)
    parent: _Class | None = None

    @property
    def root(self) -> _Class:
        found = self
        while found.parent:
            found.parent = found.parent.parent or found.parent
            found = found.parent
        return found

    def unite(self, other: _Class) -> None:
        keep, drop = self.root, other.root
        if keep is not drop:
            drop.parent, keep.exchanged_by = keep, keep.exchanged_by or drop.exchanged_by
            keep.reduced_by += drop.reduced_by
            keep.times_of += drop.times_of

    def exchange(self, node: Node | None) -> None:
        self.root.exchanged_by = self.root.exchanged_by or node


class _Flow:
    def __init__(self, votes: Set[Node]) -> None:
        self.votes = votes
        self.classes: dict[Var, dict[int, _Class]] = {}
        self.times: dict[LoopNode, _Class] = {}

    def visit(self, loop: LoopNode, is_inner: bool = False) -> None:
        for carry in loop.carries:
            own = {d: _Class(n) for d, n in enumerate(carry.current.shape) if n > 1}
            self.classes[carry.current] = self.classes[carry.final] = own
            self.unite(carry.init, own)
        for node in loop.body:
            if isinstance(node, LoopNode):
                self.visit(node, is_inner=True)
            elif node.refusal or node in self.votes or not any(map(self.classes.get, node.inputs)):
                continue  # the rule of a refused scatter would visit every lane
            elif family_of(node) is Family.REDUCTION:
                self.reduce(Reduction(node))
            elif family_of(node) is Family.RUNNING:
                self.run(Running(node))
            else:
                self.follow(node)
        predicate = loop.control.predicate
        for carry in loop.carries:
            self.unite(carry.next, self.classes[carry.current])
            for d, found in self.classes[carry.current].items():
                if predicate and d < len(predicate.shape):
                    self.flow(found, predicate, d)
        for y in loop.ys:
            self.classes[y.whole] = {d + 1: c for d, c in self.classes.get(y.element, {}).items()}
            if is_inner:
                time = _Class(y.whole.shape[0], times_of=[loop])
                self.classes[y.whole][0] = self.times.setdefault(loop, time)

    def unite(self, var: Var, dims: dict[int, _Class]) -> None:
        for d, found in self.classes.get(var, {}).items():
            dims[d].unite(found)

    def flow(self, source: _Class, var: Var, d: int) -> None:
        self.classes.setdefault(var, {}).setdefault(d, source).unite(source)

    def reduce(self, reduction: Reduction) -> None:
        node, swept = reduction.node, dict[int, _Class]()
        for var, reduced, kept in zip(node.inputs, reduction.reduced, reduction.kept, strict=True):
            for d, found in self.classes.get(var, {}).items():
                if d in kept:
                    self.flow(found, node.output, kept[d])
                else:
                    found.root.reduced_by.append(node)
                    swept.setdefault(reduced.index(d), found).unite(found)

    def run(self, running: Running) -> None:
        for d, found in self.classes[running.operand].items():
            self.flow(found, running.node.output, d)
        own = self.classes[running.node.output].setdefault(running.axis, _Class(running.length))
        own.exchange(running.node)

    def follow(self, node: Node) -> None:
        for out in node.outputs:
            axes = [Axis(n) for n in out.shape]
            asked, tested = _generic_element(node, out, axes)
            for var, position in asked:
                for d, found in self.classes.get(var, {}).items():
                    axis = position[d].atom
                    is_whole = isinstance(axis, Axis) and axis.extent == found.extent
                    if not is_whole or axis in tested:
                        found.exchange(node)
                    for out_d, out_axis in enumerate(axes):
                        if out_axis in position[d].axes:
                            source = found if is_whole else _Class(out_axis.extent, node)
                            self.flow(source, out, out_d)

    def keep_whole(self, carry: Carried, update: Node) -> None:
        """A dimension that is written a slice at a time is no lane, or each would run all steps."""
        axes = [Axis(n) for n in update.output.shape]
        _, tested = _generic_element(update, update.output, axes)
        for d, found in self.classes[carry.current].items():
            if axes[d] in tested:
                found.exchange(update)

    def exchange_repeats(self) -> None:
        """An array with one class twice, such as `outer(h, h)`, pairs its elements up."""
        for var in sorted(self.classes, key=lambda var: isinstance(var.node, LoopNode)):
            roots = self.roots(var)  # an operation of a body is blamed before its loop
            for root in roots:
                if roots.count(root) > 1:
                    root.exchange(var.node)

    def settle_streams(self, loop: LoopNode) -> None:
        """An inner scan's `ys` need no memory if each step can take its part to the outer `ys`."""
        holders: dict[_Class, list[Var]] = {time.root: [] for time in self.times.values()}
        for var in self.classes if holders else ():
            for root in holders.keys() & self.roots(var):
                holders[root].append(var)
        self._settle([loop], holders, streams=True)

    def _settle(
        self, nest: list[LoopNode], holders: Mapping[_Class, list[Var]], streams: bool
    ) -> None:
        """For the loops in the innermost of `nest`. `streams` says whether that one does."""
        around = {var for loop in nest for node in loop.body for var in node.outputs}
        around |= {y.whole for loop in nest for y in loop.ys}
        around -= {vote.inputs[0] for vote in self.votes}  # which are read whole
        for inner in nest[-1].inner_loops:
            time = self.times[inner].root if inner in self.times else None
            if time:
                too_late = _known_only_after(inner, nest)
                passes_on = around.issuperset(holders[time]) and too_late.isdisjoint(holders[time])
                alone = len(time.times_of) == 1 and not self._beside_other(inner, holders[time])
                if not (streams and passes_on and alone) or time.reduced_by:
                    time.exchange(inner)
            self._settle([*nest, inner], holders, bool(time and not time.exchanged_by))

    def _beside_other(self, scan: LoopNode, arrays: Iterable[Var]) -> bool:
        """Whether an array has the times of two scans, neither of which is inside the other."""
        others = {other for var in arrays for root in self.roots(var) for other in root.times_of}
        return any(scan not in other.nest() and other not in scan.nest() for other in others)

    def roots(self, var: Var) -> list[_Class]:
        return [found.root for found in self.classes[var].values()]

    def frozen(self) -> Dimensions:
        done: dict[_Class, Dimension] = {}
        for root in (root for var in self.classes for root in self.roots(var) if root not in done):
            time_of = root.times_of[0] if root.times_of and not root.exchanged_by else None
            reductions = tuple(dict.fromkeys(root.reduced_by))
            done[root] = Dimension(root.extent, root.exchanged_by, reductions, time_of)
        return {
            var: {d: done[dims[d].root] for d in sorted(dims)} for var, dims in self.classes.items()
        }


def _known_only_after(scan: LoopNode, nest: list[LoopNode]) -> set[Var]:
    """The arrays of enclosing steps that need a scan to have ended, or a loop after it."""
    late, inner = {carry.final for carry in scan.carries}, scan
    for loop in reversed(nest):
        following = loop.body[loop.body.index(inner) + 1 :]
        late |= {var for node in following if isinstance(node, LoopNode) for var in node.outputs}
        late = computed_from(loop.body, late)
        late |= {y.whole for y in loop.ys if y.element in late}
        inner = loop
    return late


def _generic_element(node: Node, out: Var, axes: list[Axis]) -> tuple[list[Element], set[Axis]]:
    """The elements that a rule asks for, and the axes that it compares with something."""
    rule = RULES[node.kind].element(Values(), node, out, tuple(map(along, axes)))
    asked, result = asked_by(rule)
    tests = [value for value in postorder([result]) if isinstance(value, NonNegative)]
    return asked, {axis for test in tests for axis in test.axes}
