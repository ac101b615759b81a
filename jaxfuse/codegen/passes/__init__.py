"""Passes from statements to statements. One that moves an access asks `dependence` first."""

from jaxfuse.codegen.passes.addresses import spell_addresses
from jaxfuse.codegen.passes.barriers import insert_barriers
from jaxfuse.codegen.passes.branches import form_branches
from jaxfuse.codegen.passes.cse import eliminate_common_subexpressions
from jaxfuse.codegen.passes.fast_paths import take_fast_paths
from jaxfuse.codegen.passes.pipeline import pipeline_loads
from jaxfuse.codegen.passes.races import check_barriers
from jaxfuse.codegen.passes.vectorize import gather_stores, vectorize
from jaxfuse.codegen.signature import INDEX_TYPES
from jaxfuse.codegen.statements import Body
from jaxfuse.ir.plan import Plan
from jaxfuse.launch.schedule import Schedule, converged_threads


def optimize(body: Body, plan: Plan, schedule: Schedule) -> Body:
    body = eliminate_common_subexpressions(body)  # so that equal gathered indices are one symbol
    body = vectorize(gather_stores(body))
    body = pipeline_loads(body)
    body = insert_barriers(body, converged_threads(plan, schedule))
    if schedule.branches:
        body = form_branches(body, schedule.branches)
    if plan.team:
        check_barriers(body)
    body = spell_addresses(body, INDEX_TYPES[schedule.index_bits], schedule.cluster)
    return take_fast_paths(eliminate_common_subexpressions(body))
