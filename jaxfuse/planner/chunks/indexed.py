"""Makes `xs` of a counted loop's `x[i]`, and `ys` of its `out.at[i].set(y)`.

A chunk can then read and write its own part. As a carry, all of `out` would be state.
"""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir.affine import ZERO, Axis, Position, along
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.values import Const
from jaxfuse.planner.graph.loops import Carried, LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read.support import var_of
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rules import family_of
from jaxfuse.planner.rules.evaluator import Evaluator, Misfit
from jaxfuse.planner.rules.indexing import scatter_batch_dims, scattered_places, windows

_EFFORT = 64  # values that an index may go through, as when a negative one is wrapped


@dataclass(frozen=True)
class _Walk:
    """Each step has one slice of an array, from `start` to `stop` along `dim`."""

    dim: int
    start: int
    stop: int
    is_flipped: bool  # against the order in which the scan takes its own `xs`

    def ordered(self, stacked: Array) -> Array:
        return lax.rev(stacked, [0]) if self.is_flipped else stacked


def stream_indexed(scope: Rewriter, loop: LoopNode) -> None:
    body = scope.inner()
    written = {carry: walk for carry in loop.carries if (walk := _written(loop, carry))}
    for node in loop.body:
        if walk := _read(loop, node):
            (xs,) = scope.call(node.eqn, partial(_slices, walk), node.inputs[:1])
            scope.replaced[node.output] = element = node.output.like()
            reverse = {"reverse": loop.control.reverse}
            body.nodes.append(Node("step", (xs, loop.control.count), (element,), reverse))
        else:
            body.keep(node)
    ys = {carry: _stacked(loop, carry) for carry in written}
    carries = [carry for carry in loop.carries if carry not in written]
    scope.add_loop(loop, body.nodes, carries, [*loop.ys, *ys.values()])
    for carry, walk in written.items():
        arrays = [carry.init, scope.now(ys[carry].whole)]
        (scope.replaced[carry.final],) = scope.call(loop.eqn, partial(_filled, walk), arrays)


def _slices(walk: _Walk, x: Array) -> list[Array]:
    part = lax.slice_in_dim(x, walk.start, walk.stop, axis=walk.dim)
    return [jnp.expand_dims(walk.ordered(jnp.moveaxis(part, walk.dim, 0)), walk.dim + 1)]


def _stacked(loop: LoopNode, carry: Carried) -> Stacked:
    assert carry.next.node
    element = carry.next.node.inputs[2 if carry.next.node.kind == "scatter" else 1]
    return Stacked(
        element, var_of(element.aval.update(shape=(loop.control.length, *element.shape)))
    )


def _filled(walk: _Walk, init: Array, ys: Array) -> list[Array]:
    others = [n for d, n in enumerate(init.shape) if d != walk.dim]
    part = jnp.moveaxis(walk.ordered(ys).reshape(len(ys), *others), 0, walk.dim)
    before = lax.slice_in_dim(init, 0, walk.start, axis=walk.dim)
    after = lax.slice_in_dim(init, walk.stop, None, axis=walk.dim)
    return [lax.concatenate([x for x in (before, part, after) if x.size], walk.dim)]


def _read(loop: LoopNode, node: Node) -> _Walk | None:
    if node.kind != "dynamic_slice" or node.refusal or node.inputs[0] in loop.defined:
        return None
    (source, *starts), sizes = node.inputs, node.output.shape
    evaluator, step = _at_any_step(loop)
    try:
        firsts = [evaluator.value(start, ()) for start in starts]
    except Misfit:
        return None
    limits = (n - size for n, size in zip(source.shape, sizes, strict=True))
    return _walk(loop, step, source, tuple(map(evaluator.values.clamped, firsts, limits)), sizes)


def _written(loop: LoopNode, carry: Carried) -> _Walk | None:
    update = carry.next.node
    if not update or update.refusal or update.kind not in ("dynamic_update_slice", "scatter"):
        return None
    is_read = loop.read[carry.current] > 1 or loop.read[carry.next] > 1
    if update.inputs[0] is not carry.current or is_read:
        return None
    if scattered_places(update) > 1 or scatter_batch_dims(update):
        return None
    evaluator, step = _at_any_step(loop)
    try:
        origin = (ZERO,) * len(carry.current.shape)
        ((window, _),) = evaluator.run(windows(evaluator.values, update, origin))
    except Misfit:
        return None
    is_inside = isinstance(window.in_range, Const) and window.in_range.scalar
    return _walk(loop, step, carry.current, window.corner, window.sizes) if is_inside else None


def _at_any_step(loop: LoopNode) -> tuple[Evaluator, Axis]:
    evaluator = Evaluator(lambda var: var.node is None or family_of(var.node) is None, _EFFORT)
    step = Axis(loop.control.length or 1)
    evaluator.held[loop.control.count] = lambda _: evaluator.values.index(along(step), I32)
    return evaluator, step


def _walk(
    loop: LoopNode, step: Axis, array: Var, corner: Position, sizes: tuple[int, ...]
) -> _Walk | None:
    cut = [d for d, (n, size) in enumerate(zip(array.shape, sizes, strict=True)) if size < n]
    if len(cut) != 1 or sizes[cut[0]] > 1 or (at := corner[cut[0]]).terms.keys() != {step}:
        return None
    stride = at.terms[step]
    is_flipped = (stride < 0) != loop.control.reverse
    return _Walk(cut[0], at.lo, at.hi + 1, is_flipped) if abs(stride) == 1 else None
