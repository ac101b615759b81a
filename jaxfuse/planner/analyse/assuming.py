"""Simplifies values, given that some tests hold or fail."""

from collections.abc import Mapping
from dataclasses import replace

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Affine, Atom
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.values import Apply, Computed, Const, Load, Value, postorder
from jaxfuse.planner.analyse.intervals import interval_of
from jaxfuse.planner.rules.values import Values


class Assuming:
    """`tests` are those of one lane, and `elsewhere` those of some other one."""

    def __init__(
        self,
        values: Values,
        tests: Mapping[Value, bool],
        elsewhere: Mapping[Value, bool] | None = None,
    ) -> None:
        self.values, self.elsewhere = values, _implied(elsewhere or {})
        self.known: dict[Value, Value] = {}  # what values simplify to
        self._assume(tests)

    def decides(self, test: Value, holds: bool) -> bool:
        return self.simplified(test) is self.values.const(holds, BOOL)

    def _assume(self, tests: Mapping[Value, bool]) -> None:
        """They are known in their simplified forms too, which is how a question finds them."""
        truths = _implied(tests)
        for test in filter(truths.__contains__, postorder(truths)):
            for form in (self.simplified(test), test):
                if not isinstance(form, Const):
                    self.known[form] = self.values.const(truths[test], BOOL)

    def simplified(self, root: Value) -> Value:
        known = self.known
        for value in postorder([root], lambda value: value not in known):
            if value not in known and isinstance(value, Apply):
                result = self._applied(value, *(known.get(x, x) for x in value.arguments))
                known[value] = known.get(result, result)
            elif value not in known and isinstance(value, Load) and value.operands:
                position = tuple(index.substitute(self._index) for index in value.position)
                result = self.values.load(value.buffer, position)
                known[value] = known.get(result, result)
        return known.get(root, root)

    def _index(self, atom: Atom) -> Affine:
        if isinstance(atom, Computed):
            atom = replace(atom, value=self.known.get(atom.value, atom.value))
        return Affine.of(atom)

    def _applied(self, old: Apply, *operands: Value) -> Value:
        values, name = self.values, old.op.name
        match name, operands:
            case "select", (test, on_false, on_true):
                return values.select(test, on_true, on_false)
            case "not", (Const() as test,) if test.dtype == BOOL:
                return values.const(not test.scalar, BOOL)
            case "add" | "sub", (x, Const(scalar=0)) if dtypes.is_integer(x.dtype):
                return x
            case "lt" | "le" | "gt" | "ge", (moved, bound):
                if (decided := self._stays_decided(name, moved, bound)) is not None:
                    return decided
        return values.apply(old.op, *operands, dtype=old.dtype)

    def _stays_decided(self, name: str, moved: Value, bound: Value) -> Value | None:
        """`x + d > bound` fails if `x > bound` does and `d` is not positive, and so on."""
        if not isinstance(moved, Apply) or moved.op.name != "add":
            return None
        x, distance = moved.arguments
        before = self.known.get(test := self.values.apply(name, x, bound, dtype=BOOL))
        if not isinstance(before, Const):
            return None
        goes_up = name.startswith("g") == bool(before.scalar)
        if dtypes.is_integer(x.dtype):
            # A shared counter that is still short of another lane's bound cannot wrap around.
            is_strict = (name in ("lt", "gt")) != bool(before.scalar)
            is_counter = isinstance(distance, Const) and distance.scalar == 1 and not x.axes
            is_short = is_strict and self.elsewhere.get(test) == (not before.scalar)
            return before if goes_up and is_counter and is_short else None
        low, high = interval_of(distance)
        keeps_away = low >= 0 if goes_up else high <= 0
        return before if keeps_away and not before.scalar else None  # a NaN fails every test


def _implied(tests: Mapping[Value, bool]) -> dict[Value, bool]:
    truths, stack = dict(tests), list(tests)
    while stack:
        test = stack.pop()
        if isinstance(test, Apply) and test.op.name in ("not", "and" if truths[test] else "or"):
            truths |= dict.fromkeys(test.operands, truths[test] != (test.op.name == "not"))
            stack += test.operands
    return truths
