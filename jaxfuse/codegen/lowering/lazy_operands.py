"""Marks the operands that matter only under a condition. `passes.branches` skips their work."""

from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import negated
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Apply, Value

Column = Sequence[s.Operand]
"""What one argument is at each of some points."""


class LazyOperands:
    def __init__(self, plan: Plan) -> None:
        self._team = frozenset(plan.row if plan.team else ())
        self._depth: dict[Value, int] = {}
        for value in plan.values:
            self._depth[value] = 1 + max(map(self._depth.__getitem__, value.operands), default=0)

    def marked(self, value: Apply, columns: Sequence[Column]) -> list[Column]:
        marked = list(columns)
        if value.op is OPS["select"] and self._is_uniform(value.arguments[0]):
            marked[1] = _only_if(columns[1], columns[0], False)
            marked[2] = _only_if(columns[2], columns[0], True)
        elif value.dtype == BOOL and value.op in (OPS["and"], OPS["or"]):
            # These short-circuit, and the operand that is known sooner goes first.
            first, second = sorted((0, 1), key=lambda side: self._depth[value.arguments[side]])
            if self._is_uniform(value.arguments[first]):
                marked[second] = _only_if(columns[second], columns[first], value.op is OPS["and"])
        return marked

    def _is_uniform(self, condition: Value) -> bool:
        """A warp seldom skips what only some threads of a team need, so a branch would lose."""
        return self._team.isdisjoint(condition.axes)


def _only_if(operands: Column, conditions: Column, outcome: bool) -> Column:
    """A thread's points share a branch, which any of them can ask for, so that they overlap."""
    known = {test == s.TRUE for test in conditions if isinstance(test, s.Literal)}
    unknown = (test for test in dict.fromkeys(conditions) if not isinstance(test, s.Literal))
    tests = tuple(test if outcome else negated(test) for test in unknown)
    if outcome in known or not tests:
        return operands
    wanted = tests[0] if len(tests) == 1 else s.Logical(tests, s.Logical.Kind.ANY)
    return [s.OnlyIf((operand, wanted)) for operand in operands]
