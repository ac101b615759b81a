"""Common subexpressions: what has been computed or loaded on the way here is not done again.

Lowering emits each value for each of a thread's points. With the points' coordinates put in, what
they have in common comes out as equal expressions.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import cast

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards
from jaxfuse.codegen.passes.dependence import written_in
from jaxfuse.ir.affine import Affine, Atom


def eliminate_common_subexpressions(body: s.Body) -> s.Body:
    return _Eliminator().body(body)


class _Eliminator:
    def __init__(self) -> None:
        self.available: dict[Hashable, s.Register] = {}
        self.writes: dict[s.Array, int] = {}  # counted, so that a store makes earlier loads stale
        self.replaced: dict[s.Register, s.Operand] = {}
        self.symbols: dict[Atom, Affine] = {}  # the replaced registers that indices are made of

    def body(self, body: s.Body) -> s.Body:
        outside = len(self.available)
        result = [new for statement in body for new in self.statement(statement)]
        while len(self.available) > outside:
            self.available.popitem()
        return result

    def statement(self, statement: s.Statement) -> Iterator[s.Statement]:
        operand = self.operand
        match statement:
            case s.Let(target, value):
                value = operand(value)
                if not _is_pure(value):
                    self.forget(target)
                    yield s.Let(target, value)
                elif not isinstance(value, s.Expression) or isinstance(value, s.Member):
                    self.replace(target, value)
                elif self.is_new((target.type, value), target):
                    yield s.Let(target, value)
            case s.Load(target, access):
                access = self.access(access)
                version = self.writes.get(access.array)
                if access.array.is_stash or self.is_new((access, version), target):
                    yield s.Load(target, access)
            case s.Store(access, values, staged):
                self.count_write(access.array)
                yield s.Store(self.access(access), tuple(map(operand, values)), staged)
            case s.Prefetch(access):
                yield s.Prefetch(self.access(access))
            case s.Declare(target, value):
                yield s.Declare(target, operand(value))
            case s.Assign(target, value):
                yield s.Assign(cast(s.Register | s.Dereference, operand(target)), operand(value))
            case s.Intrinsic(function, operands):
                yield s.Intrinsic(function, tuple(map(operand, operands)))
            case s.If():
                yield s.with_bodies(
                    replace(statement, condition=operand(statement.condition)), self.body
                )
            case s.For():
                start, stop, stride = map(
                    operand, (statement.start, statement.stop, statement.stride)
                )
                yield self.loop(replace(statement, start=start, stop=stop, stride=stride))
            case s.Forever():
                yield self.loop(statement)
            case _:
                yield statement

    def loop(self, loop: s.For | s.Forever) -> s.Statement:
        for array in written_in(loop.body):  # an iteration comes after the stores of the last
            self.count_write(array)
        return s.with_bodies(loop, self.body)

    def count_write(self, array: s.Array) -> None:
        self.writes[array] = self.writes.get(array, 0) + 1

    def is_new(self, key: Hashable, target: s.Register) -> bool:
        first = self.available.setdefault(key, target)
        if first is not target:
            self.replace(target, first)
        return first is target

    def replace(self, target: s.Register, value: s.Operand) -> None:
        self.replaced[target] = value
        if isinstance(target, s.Symbol) and isinstance(value, s.Symbol):
            self.symbols[target] = Affine.of(value)

    def forget(self, target: s.Register) -> None:
        """What stood for it inside a branch is out of scope at its phi."""
        if self.replaced.pop(target, None) and isinstance(target, s.Symbol):
            self.symbols.pop(target, None)

    def operand(self, operand: s.Operand) -> s.Operand:
        if isinstance(operand, s.Register):
            return self.replaced.get(operand, operand)
        if not isinstance(operand, s.Expression):
            return operand
        if self.symbols and isinstance(operand, s.IndexOf):
            return s.IndexOf((), s.substituted(operand.affine, self.symbols))
        if self.symbols and isinstance(operand, s.Holds):
            return s.Holds((), Guards(s.substituted(c, self.symbols) for c in operand.guards))
        operands = tuple(map(self.operand, operand.operands))
        return operand if operands == operand.operands else replace(operand, operands=operands)

    def access(self, access: s.Access) -> s.Access:
        return access.substituted(self.symbols) if self.symbols else access


def _is_pure(operand: s.Operand) -> bool:
    if isinstance(operand, s.Variable | s.Dereference | s.Exchange):
        return False
    return not isinstance(operand, s.Expression) or all(map(_is_pure, operand.operands))
