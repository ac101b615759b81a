"""Passes from statements to statements. One that moves an access asks `dependence` first."""

import numpy as np

from jaxfuse.codegen.passes.addresses import spell_addresses
from jaxfuse.codegen.passes.barriers import insert_barriers
from jaxfuse.codegen.passes.cse import eliminate_common_subexpressions
from jaxfuse.codegen.passes.fast_paths import take_fast_paths
from jaxfuse.codegen.passes.pipeline import pipeline_loads
from jaxfuse.codegen.passes.vectorize import gather_stores, vectorize
from jaxfuse.codegen.statements import Body


def optimize(body: Body, index_type: np.dtype) -> Body:
    body = eliminate_common_subexpressions(body)  # so that equal gathered indices are one symbol
    body = vectorize(gather_stores(body))
    body = pipeline_loads(body)
    body = insert_barriers(body)
    body = eliminate_common_subexpressions(spell_addresses(body, index_type))
    return take_fast_paths(body)
