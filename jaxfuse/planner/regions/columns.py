"""Runs a strand as a scan along its axis, with a thread for each of the many lanes inside that."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph.nodes import Graph
from jaxfuse.planner.mapping.cost import xla_time
from jaxfuse.planner.mapping.rank import choose
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.refusal import Refusal
from jaxfuse.planner.regions.cutout import Arrays, Cutout, compute
from jaxfuse.planner.regions.monoids import monoid_in
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.rules.running import RUNNING, Running
from jaxfuse.planner.setting import Target


def with_columns(strand: Cutout, seed: Running, target: Target) -> Graph | None:
    filling = strand.filling(lambda arrays: _as_scan(strand, seed, arrays))
    loop = filling.loop
    facts = analyse(loop)
    xla_us = xla_time(loop, facts, target.gpu)
    search = Search(target.gpu, math.inf, [Team()])
    listed = list(search.options(Version((loop,), loop, loop.outputs), facts))
    if isinstance(best := choose(listed, xla_us), Refusal):
        return None
    return strand.filled(filling.with_loop(best.mapped(listed, xla_us).loop))


def _as_scan(strand: Cutout, seed: Running, operands: Arrays) -> list[Array]:
    axis, shape = seed.axis, seed.operand.shape
    carriers = [*(node for node in strand.members if node.kind in RUNNING), *strand.totals]
    monoids = {node: monoid_in(node) for node in carriers}
    walked = [var for var in operands if var.shape and var.shape[axis] > 1]
    fixed = {
        v: lax.squeeze(x, [axis]) if v.shape else x for v, x in operands.items() if v not in walked
    }

    def step(before: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        arrays, totals = fixed | dict(zip(walked, xs)), dict(zip(carriers, before))
        for node in (*strand.members, *strand.totals):
            if node in totals:
                term = arrays[node.inputs[0]].astype(totals[node].dtype)
                totals[node] = monoids[node].combine(totals[node], term)
                arrays[node.output] = totals[node].astype(node.output.dtype)
            else:
                compute(node, arrays)
        return [*totals.values()], [lax.expand_dims(arrays[var], [0]) for var in strand.stored]

    like = lax.index_in_dim(
        operands[walked[0]], 0, axis, keepdims=False
    )  # as to `shard_map`'s axes
    lanes = (*shape[:axis], *shape[axis + 1 :])
    inits = [lax.full_like(like, m.identity, m.identity.dtype, lanes) for m in monoids.values()]
    xs = [jnp.moveaxis(operands[var], axis, 0) for var in walked]
    finals, ys = lax.scan(step, inits, xs, reverse=seed.reverse)
    parts = {node: lax.expand_dims(final, [axis]) for node, final in zip(carriers, finals)}
    return [
        *(jnp.moveaxis(lax.squeeze(y, [1]), 0, axis) for y in ys),
        *(compat.rebind(total.eqn, [parts[total]])[0] for total in strand.totals),
    ]
