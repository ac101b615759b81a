"""The generator's three stages, for the body of one device function."""

from jaxfuse.codegen.lowering.body import lower
from jaxfuse.codegen.passes import optimize
from jaxfuse.codegen.printer import print_body
from jaxfuse.ir.plan import Plan
from jaxfuse.launch.schedule import Schedule, Spread


def write_body(plan: Plan, schedule: Schedule, resized: Spread | None = None) -> str:
    statements = lower(plan, schedule, resized)
    return print_body(optimize(statements, schedule))
