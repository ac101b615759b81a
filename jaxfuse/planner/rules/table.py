"""The table of rules. A rule says what one element of an operation's result is made of.

It is a generator: it yields each element of an input that it needs, is sent its value, and returns
the result. Views so compose into the loads, a constant position picks a small vector apart into
scalars, and chains of any length need no recursion.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from jaxfuse.ir.affine import ZERO, Position
from jaxfuse.ir.plan import Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.values import Values

T = TypeVar("T")
Asking = Generator[tuple[Var, Position], Value, T]
Element = Callable[[Values, Node, Var, Position], Asking[Value]]


class Family(Enum):
    ARITHMETIC = auto()  # computes each element from the same position, or from its own index
    RESHAPE = auto()  # keeps the bytes as they are, and is free in XLA
    VIEW = auto()  # moves elements
    INDEXING = auto()  # moves elements to or from places that only the kernel knows
    REDUCTION = auto()


MOVES = (Family.RESHAPE, Family.VIEW, Family.INDEXING)  # the families that compute nothing


@dataclass(frozen=True)
class Rule:
    element: Element
    family: Family
    params: frozenset[str]  # those that the rule has taken into account
    cost: Callable[[Node], int]  # instructions for each element
    objection: Callable[[Node], str | None]  # why this node cannot be fused after all


RULES: dict[str, Rule] = {}


def rule(
    kinds: str,
    family: Family,
    params: str = "",
    cost: int | Callable[[Node], int] = 0,
    objection: Callable[[Node], str | None] = lambda _: None,
) -> Callable[[Element], Element]:
    """Register a rule for some kinds of node. Kinds and parameters are separated by spaces."""

    def register(element: Element) -> Element:
        price = cost if callable(cost) else lambda _: cost
        row = Rule(element, family, frozenset(params.split()), price, objection)
        RULES.update(dict.fromkeys(kinds.split(), row))
        return element

    return register


def family_of(node: Node) -> Family | None:
    """None for a loop, and for what is left to XLA."""
    return RULES[node.kind].family if node.reason is None and node.kind in RULES else None


def matching(var: Var, position: Position) -> tuple[Var, Position]:
    """The element of an operand under `position`: scalars and dimensions of 1 broadcast."""
    if 1 not in var.shape:
        return var, position[: len(var.shape)]
    return var, tuple(ZERO if n == 1 else c for c, n in zip(position, var.shape, strict=True))


def operands_at(node: Node, position: Position) -> Asking[list[Value]]:
    values = []
    for var in node.inputs:
        values.append((yield matching(var, position)))
    return values
