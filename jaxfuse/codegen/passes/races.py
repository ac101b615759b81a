"""Checks the barriers of a team's statements, once no pass moves them any more.

It follows each way through the statements by itself, and takes nothing from `barriers` on trust.
"""

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.dependence import SharedAccess, shared_accesses
from jaxfuse.errors import JaxfuseError

Unordered = set[SharedAccess]


def check_barriers(body: s.Body) -> None:
    """Raises on what would be a race or a hang."""
    if any(access.is_remote for access in _follow(body, set(), set())):
        raise JaxfuseError("A block of a cluster may end while another writes to it.")


def _follow(body: s.Body, before: Unordered, at_breaks: Unordered) -> Unordered:
    """Gives the accesses that no barrier separates from the end of the body."""
    unordered = set(before)
    for statement in body:
        if isinstance(statement, s.Barrier):
            unordered = {access for access in unordered if access.scope > statement.scope}
        elif isinstance(statement, s.If):
            if any(map(_needs_the_team, s.walk([statement]))):
                raise JaxfuseError("A barrier or a shuffle is in a branch that a thread may skip.")
            arms = (
                _follow(arm, unordered, at_breaks) for arm in (statement.body, statement.otherwise)
            )
            unordered = set().union(*arms)
        elif isinstance(statement, s.For | s.Forever):
            left: Unordered = set()
            first = _follow(statement.body, unordered, left)
            unordered = first | _follow(statement.body, first, left) | left
        elif statement is s.Jump.BREAK:
            at_breaks |= unordered
        else:
            for access in shared_accesses([statement]):
                if any(map(access.races_with, unordered)):
                    raise JaxfuseError("No barrier separates a read and a write of a shared array.")
                unordered.add(access)
    return unordered


def _needs_the_team(statement: s.Statement) -> bool:
    is_exchange = isinstance(statement, s.Let) and isinstance(statement.value, s.Exchange)
    return is_exchange or isinstance(statement, s.Barrier)
