"""What depends on what in a whole nest, across its steps too: liveness, and divergence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var


def live_in(loop: LoopNode, used: Iterable[Var]) -> set[Var]:
    """All that some of a loop's outputs need."""
    return _reached(used, dict(_sources(loop)))


def live_in_step(loop: LoopNode, used: Iterable[Var]) -> set[Var]:
    """All that some arrays need of the step that they are in."""
    state = {carry.current for carry in loop.carries}
    return _reached(used, {var: sources for var, sources in _sources(loop) if var not in state})


def diverging_in(loop: LoopNode, apart: Iterable[Var], in_lockstep: bool) -> set[Var]:
    """All that differs between threads if these arrays do. In lockstep its end does not."""
    users: dict[Var, list[Var]] = {}
    for var, sources in _sources_of_values(loop):
        for source in sources:
            users.setdefault(source, []).append(var)
    for test in loop.control.tests if in_lockstep else ():
        users.pop(test, None)
    return _reached(apart, users)


def steering_in(loop: LoopNode) -> set[Var]:
    """All that has a say in what a step computes, or in flags. The test of a trap has none."""
    results = [var for each in loop.nest() for var in each.results]
    # A vote over a scalar only hands on another's verdict.
    flags = [vote.inputs[0] for vote in loop.votes if vote.inputs[0].shape]
    return _reached(results + flags, dict(_sources_of_values(loop)))


def _sources_of_values(nest: LoopNode) -> Iterator[tuple[Var, Sequence[Var]]]:
    for var, sources in _sources(nest):
        yield var, sources[:1] if var.node and var.node.kind == kinds.TRAP else sources


def _sources(nest: LoopNode) -> Iterator[tuple[Var, Sequence[Var]]]:
    for node in nest.operations():
        yield from ((var, node.inputs) for var in node.outputs)
    for loop in nest.nest():
        for carry in loop.carries:
            yield carry.current, (carry.init, carry.next)
            yield carry.final, (carry.current, *loop.control.tests)
        yield from ((y.whole, (y.element,)) for y in loop.ys)


def _reached(starts: Iterable[Var], edges: Mapping[Var, Sequence[Var]]) -> set[Var]:
    found = set(starts)
    stack = list(found)
    while stack:
        fresh = set(edges.get(stack.pop(), ())) - found
        found |= fresh
        stack += fresh
    return found
