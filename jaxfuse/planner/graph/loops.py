"""A loop as a node of the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.graph.votes import is_vote


@dataclass(frozen=True, eq=False)
class Carried:
    """An array that each step hands to the next, at the four times that it has a name."""

    init: Var
    current: Var
    next: Var
    final: Var
    written: int | None = None  # which result of the loop's equation it is, if any
    is_used: bool = True  # whether anything reads `final`


@dataclass(frozen=True, eq=False)
class Stacked:
    """One of a scan's `ys`."""

    element: Var  # what a step puts there
    whole: Var
    written: int | None = None


@dataclass(frozen=True, eq=False)
class Control:
    """When a loop stops: after `length` steps if it is a scan, else once `predicate` fails."""

    count: Var  # steps done so far
    length: int | None = None
    reverse: bool = False
    predicate: Var | None = None  # a scalar, or under `vmap` one for each leading index
    enabled: Var | None = None  # false where a while loop is in a branch that is not taken

    @property
    def tests(self) -> list[Var]:
        return [var for var in (self.predicate, self.enabled) if var]

    @property
    def stops_apart(self) -> bool:
        return bool(self.predicate and self.predicate.shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopNode(Node):
    """A scan or a while loop. Its body uses the arrays of enclosing scopes directly.

    Those are its `inputs`. `eqn` and `operands` are the loop as it was written, for XLA.
    """

    control: Control
    carries: tuple[Carried, ...]
    ys: tuple[Stacked, ...]
    body: tuple[Node, ...]  # each after its inputs
    library_calls: tuple[Node, ...] = ()  # of XLA's step, which the body has decomposed

    @property
    def written(self) -> dict[Var, int]:
        """The outputs that `eqn` has too, each with its number there."""
        numbers = [carry.written for carry in self.carries] + [y.written for y in self.ys]
        return {var: n for var, n in zip(self.outputs, numbers) if n is not None}

    @property
    def used(self) -> list[Var]:
        """The outputs that anything reads."""
        unused = {carry.final for carry in self.carries if not carry.is_used}
        return [var for var in self.outputs if var not in unused]

    @property
    def is_as_written(self) -> bool:
        """Whether `eqn` can stand in for it."""
        return self.written.keys() >= set(self.used)

    @cached_property
    def results(self) -> list[Var]:
        """What a step computes."""
        return _results(self.control, self.carries, self.ys)

    @cached_property
    def read(self) -> Counter[Var]:
        """The arrays that a step of this very loop reads, and how often."""
        return Counter([*self.results, *(var for node in self.body for var in node.inputs)])

    @property
    def state(self) -> list[Var]:
        """What a step starts from: its number, and the carries."""
        return [self.control.count, *(carry.current for carry in self.carries)]

    @property
    def inner_loops(self) -> list[LoopNode]:
        """Those directly in its body."""
        return [node for node in self.body if isinstance(node, LoopNode)]

    @cached_property
    def defined(self) -> frozenset[Var]:
        """The arrays that belong to a step of this very loop."""
        return _defined(self.control, self.carries, self.body)

    @property
    def xs(self) -> dict[Var, Var]:
        """The arrays that a scan walks along, by what a step sees of them."""
        return {node.output: node.inputs[0] for node in self.body if node.kind == "step"}

    @property
    def is_map(self) -> bool:
        """Whether the steps are independent."""
        return not self.carries and self.control.length is not None

    @property
    def has_while(self) -> bool:
        """Whether it is one, or has one at any depth."""
        return any(loop.control.predicate for loop in self.nest())

    @property
    def has_traps(self) -> bool:
        return any(node.kind == kinds.TRAP for node in self.operations())

    @cached_property
    def votes(self) -> frozenset[Node]:
        """Those of the whole nest."""
        return frozenset(filter(is_vote, self.operations()))

    @cached_property
    def operation_count(self) -> int:
        return sum(1 for _ in self.operations())

    def nest(self) -> Iterator[LoopNode]:
        """This loop and all inside it, each before those inside it."""
        yield self
        for inner in self.inner_loops:
            yield from inner.nest()

    def all_carries(self) -> Iterator[Carried]:
        """Those of the whole nest."""
        return (carry for loop in self.nest() for carry in loop.carries)

    def operations(self) -> Iterator[Node]:
        """The nodes of the nest that are no loops."""
        nodes = (node for loop in self.nest() for node in loop.body)
        return (node for node in nodes if not isinstance(node, LoopNode))

    def makers(self, arrays: Iterable[Var]) -> list[Node]:
        """The nodes of the body that some arrays need, each after its inputs."""
        return list(producers(arrays, lambda node: node.inputs, lambda v: v not in self.defined))


def make_loop(
    written: Node,
    control: Control,
    carries: Sequence[Carried],
    ys: Sequence[Stacked],
    nodes: Sequence[Node],
    operands: tuple[Var, ...] | None = None,
    library_calls: Sequence[Node] = (),
) -> LoopNode:
    """A loop in the place of `written`, less the nodes that nothing needs."""
    results, inside = _results(control, carries, ys), set(nodes)
    effectful = [node for node in nodes if node.has_effects]
    roots = [*results, *(var for node in effectful for var in node.inputs)]
    live = {*effectful, *producers(roots, lambda node: node.inputs, lambda v: v.node not in inside)}
    body = tuple(node for node in nodes if node in live)
    defined = _defined(control, carries, body)
    used = [*(carry.init for carry in carries), *results, *(v for n in body for v in n.inputs)]
    return LoopNode(
        written.kind,
        tuple(var for var in dict.fromkeys(used) if var not in defined),
        (*(carry.final for carry in carries), *(y.whole for y in ys)),
        written.params,
        written.eqn,
        operands=written.operands if operands is None else operands,
        is_decomposed=written.is_decomposed,
        control=control,
        carries=tuple(carries),
        ys=tuple(ys),
        body=body,
        library_calls=tuple(library_calls),
    )


def _results(control: Control, carries: Iterable[Carried], ys: Iterable[Stacked]) -> list[Var]:
    return [*(carry.next for carry in carries), *(y.element for y in ys), *control.tests]


def _defined(control: Control, carries: Iterable[Carried], body: Iterable[Node]) -> frozenset[Var]:
    computed = (var for node in body for var in node.outputs)
    return frozenset([control.count, *(carry.current for carry in carries), *computed])
