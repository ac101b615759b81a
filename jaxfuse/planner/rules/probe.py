"""Runs one rule by itself, to learn what it asks for. The flow of data is so described once."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxfuse.ir.affine import Position
from jaxfuse.ir.values import Value
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rules.table import Asking, T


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
