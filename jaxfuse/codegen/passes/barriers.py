"""Puts a barrier wherever a thread could miss, or spoil, what another of its team needs.

Each element of a shared array has one writer, so only a read and a write can race. All threads of
a team take the same way through the statements, and differ only in the guards of their accesses.
A barrier comes as late as it can, so that one serves for all the accesses before it.
"""

from dataclasses import replace

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.dependence import SharedAccess, shared_accesses
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope

Pending = frozenset[SharedAccess]
"""What some thread may have done since the threads that it concerns last waited for each other."""


def insert_barriers(body: s.Body, converged: int = WARP) -> s.Body:
    if not shared_accesses(body):
        return body
    result, pending = _Inserter(converged).body(body, frozenset())
    return [*result, s.Barrier(Scope.CLUSTER)] if any(x.is_remote for x in pending) else result


class _Inserter:
    def __init__(self, converged: int) -> None:
        self.converged = converged

    def body(self, body: s.Body, pending: Pending) -> tuple[s.Body, Pending]:
        result: list[s.Statement] = []
        for statement in body:
            own = shared_accesses([statement])
            racing = (x.scope for x in own if any(map(x.races_with, pending)))
            if scope := max(racing, default=None):
                result.append(s.Barrier(scope, self.converged))
                pending = frozenset(x for x in pending if x.scope > scope)
            if own and isinstance(statement, s.For | s.Forever):
                statement = replace(statement, body=self.iteration(statement.body))
            result.append(statement)
            pending |= own
        return result, pending

    def iteration(self, body: s.Body) -> s.Body:
        """It follows the one before, and so starts with what that has left pending."""
        carried: Pending = frozenset()
        while True:
            result, left = self.body(body, carried)
            if left <= carried:
                return result
            carried |= left
