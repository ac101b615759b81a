"""Computes division, square roots and sines by their fast paths, which have no branch.

Neighbouring calls of one op share a single branch to the general form, so that their instructions
can overlap. This pass assigns to registers again, and so comes last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxfuse.codegen import statements as s
from jaxfuse.ir.dtypes import BOOL

Calls = dict[s.Register, s.Call]


def take_fast_paths(body: s.Body) -> s.Body:
    result: list[s.Statement] = []
    calls: Calls = {}
    for statement in body:
        match statement:
            case s.Let(target, s.Call(has_fast_path=True) as call):
                if not _can_join(call, calls):
                    result += _under_one_flag(calls)
                    calls = {}
                calls[target] = call
            case _:
                result += [*_under_one_flag(calls), s.with_bodies(statement, take_fast_paths)]
                calls = {}
    return [*result, *_under_one_flag(calls)]


def _can_join(call: s.Call, calls: Calls) -> bool:
    same_op = all(other.op is call.op for other in list(calls.values())[:1])
    return same_op and not any(operand in calls for operand in call.operands)


def _under_one_flag(calls: Calls) -> Iterator[s.Statement]:
    if not calls:
        return
    ok = s.Variable(BOOL, "ok")
    yield s.Declare(ok, s.TRUE)
    for target, call in calls.items():
        yield s.Declare(target, replace(call, operands=(*call.operands, ok)))
    again: Sequence[s.Statement] = [s.Assign(target, call) for target, call in calls.items()]
    yield s.If(s.Logical((ok,), s.Logical.Kind.NOT), again, is_rare=True)
