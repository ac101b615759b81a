"""Demand analysis: the conditions that all hold whenever the result of a statement is used.

It runs backwards over one body. A loop or a branch in it is one statement, with a summary of what
it reads and writes. Conditions are boolean operands, and a demand is a set of them: the empty set
means always.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.ops import OPS

MOST_CONDITIONS = 16  # in a demand, which keeps a long chain of selects from taking quadratic time

Demand = frozenset[s.Operand]
UNCONDITIONAL: Demand = frozenset()

Location = s.Register | s.Array
# Stands for all that is not the thread's own: a result may have taken an operand's buffer.
MEMORY = s.Array(BOOL, 0, "memory")

_COMPARISONS = {OPS[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(eq=False)
class Summary:
    """What a statement does, as seen from the body that it stands in."""

    statement: s.Statement
    reads: dict[Location, Demand] = field(default_factory=dict)  # each with when it matters
    writes: set[Location] = field(default_factory=set)
    defines: Location | None = None  # what comes into being here, and ends with the body
    cost: float = 0  # instructions; infinite if they may never end
    jumps: bool = False  # out of the body

    def read(self, location: Location, demand: Demand = UNCONDITIONAL) -> None:
        self.reads[location] = self.reads.get(location, demand) & demand


def demands_in(body: Sequence[Summary]) -> dict[Summary, Demand]:
    """In the order of the body. A statement that nothing needs is left out."""
    own = {each.defines for each in body}
    needed: dict[Location, Demand] = {}
    demands: dict[Summary, Demand] = {}
    for each in reversed(body):
        uses = [needed[location] for location in each.writes if location in needed]
        if each.jumps or not each.writes <= own or isinstance(each.statement, s.Allocate):
            uses = [UNCONDITIONAL]
        if each.defines:
            needed.pop(each.defines, None)
        if uses:
            demands[each] = demand = uses[0].intersection(*uses[1:])
            for location, when in each.reads.items():
                wanted = both(demand, when)
                needed[location] = needed.get(location, wanted) & wanted
    return dict(reversed(demands.items()))


def both(outer: Demand, inner: Demand) -> Demand:
    """To leave conditions out is always safe: it only makes a statement run more often."""
    return outer | inner if inner and len(outer) < MOST_CONDITIONS else outer


def registers_in(operand: s.Operand) -> Iterator[s.Register]:
    match operand:
        case s.Register():
            yield operand
        case s.IndexOf():
            yield from s.symbols_in([operand.affine])
        case s.Holds():
            yield from s.symbols_in(operand.guards)
        case s.Expression():
            for inner in operand.operands:
                yield from registers_in(inner)


class Implications:
    """What follows from a condition: `c` and `d` from `c & d`, and `c` from `int(c) >= 1`."""

    def __init__(self, body: s.Body) -> None:
        self._calls = {
            each.target: each.value
            for each in s.walk(body)
            if isinstance(each, s.Let) and isinstance(each.value, s.Call)
        }
        self._found: dict[s.Operand, Demand] = {}
        self.order: dict[s.Operand, int] = {}  # as first met, to break ties alike on every run

    def of(self, condition: s.Operand) -> Demand:
        """It and its consequences, in the one form that equivalent conditions share."""
        if condition not in self._found:
            found = list(islice(self._consequences(condition), MOST_CONDITIONS // 2))
            for each in found:
                self.order.setdefault(each, len(self.order))
            self._found[condition] = frozenset(found)
        return self._found[condition]

    def _consequences(self, condition: s.Operand) -> Iterator[s.Operand]:
        pending = [(condition, True)]
        for test, outcome in pending:
            while same := self._restated(test):
                test, outcome = same[0], outcome == same[1]
            if not isinstance(test, s.Literal | s.Zero):
                yield test if outcome else s.Logical((test,), s.Logical.Kind.NOT)
            if (call := self._call(test)) and call.op is OPS["and" if outcome else "or"]:
                pending += ((s.unmarked(operand), outcome) for operand in call.operands)

    def _call(self, operand: s.Operand) -> s.Call | None:
        return self._calls.get(operand) if isinstance(operand, s.Register) else None

    def _restated(self, test: s.Operand) -> tuple[s.Operand, bool] | None:
        """An earlier boolean that decides the test, and the outcome for which the test holds."""
        if isinstance(test, s.Logical) and test.kind is s.Logical.Kind.NOT:
            return test.operands[0], False
        if not (call := self._call(test)):
            return None
        if call.op is OPS["not"]:
            return call.operands[0], False
        if call.op not in _COMPARISONS or not isinstance(bound := call.operands[1], s.Literal):
            return None
        cast = self._call(call.operands[0])
        if not cast or cast.op is not OPS["convert_element_type"]:
            return None
        (source,) = cast.operands
        if not isinstance(source, s.Register) or source.type != BOOL:
            return None
        if_false, if_true = call.op.evaluate(BOOL, np.array([0, 1], bound.dtype), bound.scalar)
        return None if if_false == if_true else (source, bool(if_true))
