"""Runs a strand as a scan along its axis, with a thread for each of the many lanes inside that."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph.nodes import Graph
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.regions.cutout import Arrays, Cutout, compute
from jaxfuse.planner.regions.monoids import monoid_in
from jaxfuse.planner.regions.ranking import running_contest
from jaxfuse.planner.regions.strands import instructions_in
from jaxfuse.planner.rules.running import RUNNING, Running
from jaxfuse.planner.setting import Target


def with_columns(strand: Cutout, seed: Running, target: Target) -> Graph | None:
    filling = strand.filling(lambda arrays: _as_scan(strand, seed, arrays))
    loop, gpu = filling.loop, target.gpu
    contest = running_contest((n for n in strand.members if n.kind in RUNNING), [Team()], gpu)
    others_us = gpu.compute_us(instructions_in(strand.members) * seed.operand.size)
    mapped = contest.winner(loop, analyse(loop), gpu, others_us + gpu.xla_step_us)
    return strand.filled(filling.with_loop(mapped)) if mapped else None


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

    # Under `shard_map`, a carry must vary along the mesh as its terms do.
    like = lax.index_in_dim(operands[walked[0]], 0, axis, keepdims=False)
    lanes = (*shape[:axis], *shape[axis + 1 :])
    inits = [lax.full_like(like, m.identity, m.identity.dtype, lanes) for m in monoids.values()]
    xs = [jnp.moveaxis(operands[var], axis, 0) for var in walked]
    finals, ys = lax.scan(step, inits, xs, reverse=seed.reverse)
    parts = {node: lax.expand_dims(final, [axis]) for node, final in zip(carriers, finals)}
    return [
        *(jnp.moveaxis(lax.squeeze(y, [1]), 0, axis) for y in ys),
        *(compat.rebind(total.eqn, [parts[total]])[0] for total in strand.totals),
    ]
