"""The generator's three stages, for the body of one device function."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.body import lower
from jaxfuse.codegen.passes import optimize
from jaxfuse.codegen.printer import print_body
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Buffer
from jaxfuse.launch.schedule import Schedule, Spread
from jaxfuse.launch.scratch import reserved_scratch


class Function(NamedTuple):
    text: str
    shared_bytes: int = 0
    scratch_bytes: int = 0


def write_function(
    plan: Plan,
    schedule: Schedule,
    resized: Spread | None = None,
    in_place: Mapping[Buffer, Buffer] = MappingProxyType({}),
) -> Function:
    statements = optimize(lower(plan, schedule, resized, in_place), plan, schedule)

    def end_of(kind: type[s.Shared | s.GridScratch], start: int = 0) -> int:
        allocated = (x for x in statements if isinstance(x, s.Allocate))
        ends = (x.home.offset + x.array.nbytes for x in allocated if isinstance(x.home, kind))
        return max(ends, default=start)

    scratch_bytes = end_of(s.GridScratch, reserved_scratch(plan, schedule))
    return Function(print_body(statements), end_of(s.Shared), scratch_bytes)
