"""The table of rules. A rule says what one element of an operation's result is made of.

It is a generator: it yields each element of an input that it needs, is sent its value, and returns
the result. Views so compose into the loads, a constant position picks a small vector apart into
scalars, and chains of any length need no recursion.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from jaxfuse.ir.affine import ZERO, Position
from jaxfuse.ir.values import Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Refusal
from jaxfuse.planner.rules.parameters import Understood, understands
from jaxfuse.planner.rules.values import Values

T = TypeVar("T")
Element = tuple[Var, Position]
Asking = Generator[Element, Value, T]
ElementRule = Callable[[Values, Node, Var, Position], Asking[Value]]
Objection = Callable[[Node], Refusal | None]


class Family(Enum):
    ARITHMETIC = auto()  # computes each element from the same position, or from its own index
    RESHAPE = auto()  # keeps the bytes as they are, and is free in XLA
    VIEW = auto()  # moves elements
    INDEXING = auto()  # moves elements to or from places that only the kernel knows
    REDUCTION = auto()
    RUNNING = auto()  # combines each element with all before it, as `cumsum` does


MOVES = (Family.RESHAPE, Family.VIEW, Family.INDEXING)  # the families that compute nothing


@dataclass(frozen=True)
class Rule:
    element: ElementRule
    family: Family
    params: Understood | None  # None: no primitive is of this kind, only nodes of the planner's
    cost: Callable[[Node], int]  # instructions for each element
    objection: Objection  # why this node cannot be fused after all


RULES: dict[str, Rule] = {}
NO_PARAMETERS = understands()


def rule(
    kinds: str,
    family: Family,
    params: Understood | None = NO_PARAMETERS,
    cost: int | Callable[[Node], int] = 0,
    objection: Objection = lambda _: None,
) -> Callable[[ElementRule], ElementRule]:
    """Register a rule for some kinds of node, separated by spaces."""

    def register(element: ElementRule) -> ElementRule:
        price = cost if callable(cost) else lambda _: cost
        RULES.update(dict.fromkeys(kinds.split(), Rule(element, family, params, price, objection)))
        return element

    return register


def family_of(node: Node) -> Family | None:
    """None for a loop, and for what is left to XLA."""
    return RULES[node.kind].family if node.refusal is None and node.kind in RULES else None


def matching(var: Var, position: Position) -> Element:
    """The element of an operand under `position`: scalars and dimensions of 1 broadcast."""
    if 1 not in var.shape:
        return var, position[: len(var.shape)]
    return var, tuple(ZERO if n == 1 else c for c, n in zip(position, var.shape, strict=True))


def operands_at(node: Node, position: Position) -> Asking[list[Value]]:
    return ask_all([matching(var, position) for var in node.inputs])


def ask_all(elements: Sequence[Element]) -> Asking[list[Value]]:
    values = []
    for element in elements:
        values.append((yield element))
    return values
