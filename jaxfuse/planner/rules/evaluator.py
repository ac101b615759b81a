"""Turns elements of arrays into values, by following the rules back to the loads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfuse.ir.affine import Position, bounds_checks
from jaxfuse.ir.dtypes import F32, F64, is_exact
from jaxfuse.ir.values import Buffer, Table, Value
from jaxfuse.planner import limits
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rules.table import RULES, Asking, Element, ElementRule, T
from jaxfuse.planner.rules.values import Values

TABLE_ENTRIES = 256  # of a constant that becomes part of the code
MOST_TABLES = 24  # of a plan, so that they fit the 64 KiB of constant memory


class Misfit(Exception):
    """A task does not fit the plan that it was to join, and so gets another."""


class Evaluator:
    def __init__(self, in_memory: Callable[[Var], bool], limit: int | None = None) -> None:
        self.values = Values()
        self.known: dict[Element, Value] = {}
        # Arrays that this kernel makes itself: a thread has only its own elements of them.
        self.held: dict[Var, Callable[[Position], Value]] = {}
        self.rules: dict[Node, ElementRule] = {}  # in place of those of the table
        self.joins: list[tuple[Node, Position]] = []  # concatenations, as they were asked for
        self.limit = limit  # on `effort`
        # Worth it for a loop, though other values then take another kernel.
        self.embeds_constants = False
        self._tables: dict[Var, Table] = {}
        self._in_memory = in_memory

    @property
    def effort(self) -> int:
        """The values made, and a share for the elements that views have led through."""
        return self.values.weight + len(self.known) // 8

    def value(self, var: Var, position: Position) -> Value:
        return self.run(_just(var, position))

    def compute(self, var: Var, position: Position) -> Value:
        """As `value`, for the array that the kernel is there to put into memory."""
        return self.run(self._ask(var, position))

    def run(self, asking: Asking[T]) -> T:
        stack: list[tuple[Element | None, Asking[Any]]] = [(None, asking)]
        answer: Any = None
        while stack:
            if self.limit and self.effort > self.limit:
                raise Misfit("the plan would be too large")
            element, rule = stack[-1]
            try:
                wanted = rule.send(answer)
            except StopIteration as done:
                answer = done.value
                stack.pop()
                if element:
                    self.known[element] = answer
                continue
            if (answer := self._at_hand(*wanted)) is None:
                stack.append((wanted, self._ask(*wanted)))
        return answer

    def _at_hand(self, var: Var, position: Position) -> Value | None:
        if var.constant is not None:
            return self.values.const(var.constant, var.dtype)
        if (known := self.known.get((var, position))) is not None:
            return known
        if var in self.held:
            return self.held[var](position)
        if self.embeds_constants and var.contents is not None and var.size <= TABLE_ENTRIES:
            return self._entry(var, var.contents, position)
        return self.values.load(var.buffer, position) if self._in_memory(var) else None

    def _entry(self, var: Var, contents: np.ndarray, position: Position) -> Value:
        if not all(coordinate.is_constant for coordinate in position):
            return self.values.load(self._table(var, contents), position)
        is_outside = bounds_checks(position, var.shape)
        entry = 0 if is_outside else contents[tuple(c.offset for c in position)]
        return self.values.const(entry, var.dtype)

    def _table(self, var: Var, contents: np.ndarray) -> Buffer:
        """Or else the operand, as where C++ has no constant expression for an entry."""
        is_plain = is_exact(var.dtype) or (var.dtype in (F32, F64) and np.isfinite(contents).all())
        if is_plain and var not in self._tables and len(self._tables) < MOST_TABLES:
            self._tables[var] = Table(var.shape, var.dtype, contents.tobytes())
        return self._tables.get(var, var.buffer)

    def _ask(self, var: Var, position: Position) -> Asking[Value]:
        node = var.node
        assert node is not None
        if self.limit and any(c.weight > limits.INDEX_WEIGHT for c in position):
            raise Misfit("an array is reshaped and reordered too many times over")
        if node.kind in kinds.JOINS:
            self.joins.append((node, position))
        return self.rules.get(node, RULES[node.kind].element)(self.values, node, var, position)


def foreign(_: Position) -> Value:
    """What an array in `held` answers, if no element but those in `known` is the thread's own."""
    raise Misfit("it reads an element that another thread computes")


def _just(var: Var, position: Position) -> Asking[Value]:
    return (yield var, position)
