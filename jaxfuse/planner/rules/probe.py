"""Runs one rule by itself, to learn what it asks for. The flow of data is so described once."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxfuse.ir.affine import Position
from jaxfuse.ir.values import Value
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rules.table import Asking, Element, T


@dataclass(frozen=True, eq=False, repr=False)
class Unknown(Value):
    """Stands for an element that a rule has asked for."""


def probe(asking: Asking[T], answer: Callable[[Var, Position], Value]) -> T:
    try:
        element = next(asking)
        while True:
            element = asking.send(answer(*element))
    except StopIteration as done:
        result: T = done.value
        return result


def asked_by(asking: Asking[T]) -> tuple[list[Element], T]:
    """The elements that a rule asks for, and what it makes of them if nothing is known of them."""
    asked: list[Element] = []

    def answer(var: Var, position: Position) -> Value:
        asked.append((var, position))
        return Unknown(var.dtype, frozenset())

    result = probe(asking, answer)
    return asked, result
