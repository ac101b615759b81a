"""Collects statements, and keeps track of what is in scope where the next one goes."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards, guards_for
from jaxfuse.ir.affine import Affine


class Builder:
    def __init__(self, index_type: np.dtype) -> None:
        self.index_type = index_type
        self.body: list[s.Statement] = []
        self._outermost, self._start = self.body, 1  # after the thread's number
        self.bound: dict[Hashable, s.Operand] = {}  # what the plan's values have become
        self._assumed: dict[Affine, int] = {}

    def add(self, statement: s.Statement) -> None:
        self.body.append(statement)

    def let(self, type_: s.Type, value: s.Operand, prefix: str = "v") -> s.Register:
        register = s.Register(type_, prefix)
        self.add(s.Let(register, value))
        return register

    def variable(self, type_: s.Type, value: s.Operand, prefix: str) -> s.Variable:
        variable = s.Variable(type_, prefix)
        self.add(s.Declare(variable, value))
        return variable

    def symbol(self, value: s.Operand, limit: int, is_data: bool = False) -> Affine:
        """An integer that lies in `[0, limit]`, as an index."""
        symbol = s.Symbol(self.index_type, "i", limit, is_data=is_data)
        self.add(s.Let(symbol, s.Cast((value,), self.index_type)))
        return Affine.of(symbol)

    def symbol_at_start(self, value: s.Operand, limit: int) -> Affine:
        """One that is made of the numbers of the thread and its block, and is in every scope."""
        symbol = s.Symbol(self.index_type, "i", limit)
        self._outermost.insert(self._start, s.Let(symbol, value))
        self._start += 1
        return Affine.of(symbol)

    def given(self, name: str, limit: int) -> s.Symbol:
        return s.Symbol(self.index_type, limit=limit, given_as=name)

    # ---- Scopes ----

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is bound or assumed within it is forgotten afterwards."""
        count, assumed = len(self.bound), self._assumed
        yield
        while len(self.bound) > count:
            self.bound.popitem()
        self._assumed = assumed

    @contextmanager
    def nested(self) -> Iterator[list[s.Statement]]:
        """Collects a body, for the caller to put into a statement."""
        outer, self.body = self.body, []
        with self.scope():
            yield self.body
        self.body = outer

    @contextmanager
    def branch(self, condition: s.Operand) -> Iterator[None]:
        with self.nested() as body:
            yield
        self.add(s.If(condition, body))

    @contextmanager
    def loop(
        self, counter: s.Symbol, start: Affine, stop: Affine, stride: Affine, **options: Any
    ) -> Iterator[Affine]:
        with self.nested() as body:
            yield Affine.of(counter)
        first, end, step = (s.IndexOf((), affine) for affine in (start, stop, stride))
        self.add(s.For(counter, first, end, step, body, **options))

    # ---- Guards ----

    def guards(self, checks: Iterable[Affine]) -> Guards | None:
        return guards_for(checks, self._assumed)

    def assume(self, guards: Guards) -> None:
        """These guards, and all that follow from them, hold for the rest of the scope."""
        self._assumed = self._assumed | {guard - guard.offset: guard.offset for guard in guards}


def holds(guards: Guards | None) -> s.Operand:
    if not guards:
        return s.FALSE if guards is None else s.TRUE
    return s.Holds((), guards)


def negated(condition: s.Operand) -> s.Operand:
    return s.Logical((condition,), s.Logical.Kind.NOT)
