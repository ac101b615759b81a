"""Turns elements of arrays into values, by following the rules back to the loads."""

from collections.abc import Callable
from typing import Any

from jaxfuse.ir.affine import Position
from jaxfuse.ir.plan import Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Refusal, Var
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.rules.table import Asking, T
from jaxfuse.planner.rules.values import Values

Element = tuple[Var, Position]


class Evaluator:
    def __init__(self, in_memory: Callable[[Var], bool], limit: int | None = None) -> None:
        self.values = Values()
        self.known: dict[Element, Value] = {}
        # Arrays that this kernel makes itself: a thread has only its own elements of them.
        self.held: dict[Var, Callable[[Position], Value]] = {}
        self.joins: list[tuple[Node, Position]] = []  # concatenations, as they were asked for
        self._in_memory, self._limit = in_memory, limit

    def value(self, var: Var, position: Position) -> Value:
        return self.run(_just(var, position))

    def compute(self, var: Var, position: Position) -> Value:
        """As `value`, for the array that the kernel is there to put into memory."""
        return self.run(self._ask(var, position))

    def run(self, asking: Asking[T]) -> T:
        stack: list[tuple[Element | None, Asking[Any]]] = [(None, asking)]
        answer: Any = None
        while stack:
            if self._limit and len(self.values) + len(self.known) // 8 > self._limit:
                raise Refusal(f"a step takes a lane more than {self._limit} operations")
            element, rule = stack[-1]
            try:
                wanted = rule.send(answer)
                answer = self._at_hand(*wanted)
            except StopIteration as done:
                answer = done.value
                stack.pop()
                if element:
                    self.known[element] = answer
                continue
            except Refusal as refusal:
                refusal.node = refusal.node or (element[0].node if element else None)
                raise
            if answer is None:
                stack.append((wanted, self._ask(*wanted)))
        return answer

    def _at_hand(self, var: Var, position: Position) -> Value | None:
        if var.constant is not None:
            return self.values.const(var.constant, var.dtype)
        if (known := self.known.get((var, position))) is not None:
            return known
        if var in self.held:
            return self.held[var](position)
        return self.values.load(var.buffer, position) if self._in_memory(var) else None

    def _ask(self, var: Var, position: Position) -> Asking[Value]:
        assert var.node is not None
        if self._limit and any(c.weight > limits.INDEX_WEIGHT for c in position):
            raise Refusal("it reshapes and reorders an array too many times over")
        if var.node.kind in kinds.JOINS:
            self.joins.append((var.node, position))
        return RULES[var.node.kind].element(self.values, var.node, var, position)


def refuse(_: Position) -> Value:
    """What an array in `held` answers, if no element but those in `known` is the thread's own."""
    raise Refusal("it reads an element that another thread computes")


def _just(var: Var, position: Position) -> Asking[Value]:
    return (yield var, position)
