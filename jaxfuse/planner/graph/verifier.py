"""The invariants that every stage may rely on, and must leave intact. Tests turn the checks on."""

from collections.abc import Iterable, Iterator, Sequence

from jaxfuse.errors import JaxfuseError
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var

is_on = False


def check(stage: str, faults: Iterable[str]) -> None:
    """`faults` is lazy, so it costs nothing while the checks are off."""
    for fault in faults if is_on else ():
        raise JaxfuseError(f"The planner has gone wrong in `{stage}`: {fault}.")


def faults_in(nodes: Sequence[Node], results: Iterable[Var], given: Iterable[Var]) -> Iterator[str]:
    """What is wrong with nodes that compute `results` from the `given` arrays."""
    known = set(given)

    def is_known(var: Var) -> bool:
        return var in known or var.constant is not None or var.is_closed_over or not var.size

    for node in nodes:
        if not all(map(is_known, node.inputs)):
            yield f"{node.kind} uses an array that is not defined before it"
        if any(var.node is not node or var in known for var in node.outputs):
            yield f"a result of {node.kind} has another definition"
        if isinstance(node, LoopNode):
            yield from _faults_in_loop(node)
        known.update(node.outputs)
    if not all(map(is_known, results)):
        yield "a result is never defined"


def _faults_in_loop(loop: LoopNode) -> Iterator[str]:
    control = loop.control
    yield from faults_in(loop.body, loop.results, [*loop.inputs, *loop.state])
    if (control.length is None) == (control.predicate is None):
        yield "a loop must have either a length or a predicate"
    for carry in loop.carries:
        arrays = carry.init, carry.current, carry.next, carry.final
        if len({(var.shape, var.dtype) for var in arrays}) > 1:
            yield "a carry changes its type"
    for y in loop.ys:
        if (y.whole.shape, y.whole.dtype) != ((control.length, *y.element.shape), y.element.dtype):
            yield "one of the ys is not a stack of its elements"
