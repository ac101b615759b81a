"""The forms that a while loop's predicate can have: a count, or a poll of its lanes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner.analyse.carries import counter_stride
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var


@dataclass(frozen=True)
class Poll:
    """A loop goes on while any lane is active, as by `jnp.any(active)` or `~jnp.all(done)`."""

    reduction: Node

    @property
    def flags(self) -> Var:
        return self.reduction.inputs[0]

    @property
    def when_active(self) -> bool:
        """What a lane's flag is then."""
        return self.reduction.kind == "reduce_or"


def poll_of(loop: LoopNode) -> Poll | None:
    """The predicate may have other conditions too, all of which must hold."""
    polls = []
    for condition in _conditions(loop):
        is_negated = condition.node is not None and condition.node.kind == "not"
        result = condition.node.inputs[0] if condition.node and is_negated else condition
        node, kind = result.node, "reduce_and" if is_negated else "reduce_or"
        if node and node.kind == kind and not node.refusal and result in loop.defined:
            polls.append(Poll(node))
    if len(polls) != 1:
        return None
    uses = Counter(var for node in loop.body for var in node.inputs)
    return polls[0] if uses[polls[0].reduction.output] <= 1 else None


def polls_in(loop: LoopNode) -> set[Node]:
    """The reductions of those of a whole nest."""
    return {poll.reduction for poll in map(poll_of, loop.nest()) if poll}


@dataclass(frozen=True)
class Count:
    """A counter that goes up by one, from a value among `starts`, until it is `stop`."""

    carry: Carried
    starts: range
    stop: int

    @property
    def most_steps(self) -> int:
        return self.stop - self.starts[0]

    @property
    def fewest_steps(self) -> int:
        return self.stop - self.starts[-1]


def count_of(loop: LoopNode) -> Count | None:
    """The one that ends a loop, if nothing else can end it earlier."""
    counts = [count for test in _conditions(loop) if (count := _as_count(loop, test))]
    if not counts or len(counts) < len(list(_conditions(loop))):
        return None
    first = min(counts, key=lambda count: count.fewest_steps)
    others = (count.fewest_steps for count in counts if count is not first)
    return first if all(steps >= first.most_steps for steps in others) else None


def _conditions(loop: LoopNode) -> Iterator[Var]:
    predicate = loop.control.predicate
    stack = [predicate] if predicate and not predicate.shape else []
    while stack:
        var = stack.pop()
        if var.node and var.node.kind == "and" and var.dtype == BOOL and var in loop.defined:
            stack += var.node.inputs
        else:
            yield var


def _as_count(loop: LoopNode, test: Var) -> Count | None:
    if test.node is None or test.node.kind != "lt" or test.node.inputs[1].constant is None:
        return None
    counter, stop = test.node.inputs
    carry = next((carry for carry in loop.carries if carry.current is counter), None)
    stride = carry and counter_stride(carry)
    if not (carry and stride and carry.next.node and carry.next.node.kind == "add"):
        return None
    starts = _values_of(carry.init)
    if stride.constant != 1 or not starts:
        return None
    return Count(carry, range(min(starts), max(starts) + 1), int(stop.constant or 0))


def _values_of(scalar: Var, depth: int = 4) -> list[int]:
    """All that it can be, if it is chosen among constants."""
    if scalar.constant is not None:
        return [int(scalar.constant)]
    node = scalar.node
    if node is None or node.kind not in ("select_n", "identity") or not depth:
        return []
    cases = [_values_of(case, depth - 1) for case in node.inputs[node.kind == "select_n" :]]
    return [value for case in cases for value in case] if all(cases) else []
