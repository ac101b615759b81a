"""Puts a barrier wherever a thread could miss, or spoil, what another of its team needs.

Each element of a shared array has one writer, so only a read and a write can race. All threads of
a team take the same way through the statements, and differ only in the guards of their accesses.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.dependence import read_in, written_in
from jaxfuse.ir.hierarchy import Scope


@dataclass
class _SinceBarrier:
    """The arrays that some thread may have touched since the team last waited."""

    read: set[s.Array] = field(default_factory=set)
    written: set[s.Array] = field(default_factory=set)

    def also(self, body: s.Body) -> "_SinceBarrier":
        return _SinceBarrier(self.read | read_in(body), self.written | written_in(body))


def insert_barriers(body: s.Body) -> s.Body:
    if all(array.shared_by is Scope.THREAD for array in written_in(body)):
        return body
    return _with_barriers(body, _SinceBarrier())


def _with_barriers(body: s.Body, pending: _SinceBarrier) -> s.Body:
    result: list[s.Statement] = []
    for statement in body:
        if isinstance(statement, s.Load | s.Store):
            array, is_load = statement.access.array, isinstance(statement, s.Load)
            races = array in (pending.written if is_load else pending.read)
            if races and array.shared_by is not Scope.THREAD:
                result.append(s.Barrier(array.shared_by))
                pending = _SinceBarrier()
        elif isinstance(statement, s.For | s.Forever):  # an iteration follows the one before
            inside = _with_barriers(statement.body, pending.also(statement.body))
            statement = replace(statement, body=inside)
        elif isinstance(statement, s.If):
            statement = s.with_bodies(statement, partial(_with_barriers, pending=pending))
        pending = pending.also([statement])
        result.append(statement)
    return result
