"""A scan as passes over chunks of its steps. Each pass is a plain loop, with the chunks as lanes.

1. Each chunk finds the affine map that its steps amount to.
2. A scan of those maps gives the state that each chunk starts from, and whether to trust that.
3. If not, the steps as written find those states, one after the other. Else this loop has no step.
4. Each chunk runs the steps as written from its start, for the `ys` and the totals.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir.powers import ceil_div
from jaxfuse.planner.analyse.affinity import Recurrence, System
from jaxfuse.planner.chunks import steps, stretches
from jaxfuse.planner.chunks.stretches import Peaks, Vector
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rewrite.widening import wide, wide_dtype

T = TypeVar("T")


@dataclass(frozen=True)
class Chunking:
    length: int  # steps of a chunk
    fan_in: int  # maps that one thread composes


class _Inputs(NamedTuple):
    """What differs between steps. The number of a step that only pads a chunk is out of range."""

    number: Array
    xs: list[Array]


class _Map(NamedTuple):
    """What the steps of one chunk have come to so far.

    Sums over the steps bound the peaks. Each takes one instruction, where a maximum takes several.
    """

    linear: list[Vector]
    offset: Vector
    linear_squares: Array
    offset_magnitudes: Array


def in_chunks(
    loop: LoopNode, recurrence: Recurrence, chunking: Chunking, *inputs: Array
) -> list[Array]:
    """The loop's outputs from its inputs."""
    with jax.enable_x64():
        return _Passes(loop, recurrence, chunking, dict(zip(loop.inputs, inputs))).outputs()


class _Passes:
    def __init__(
        self, loop: LoopNode, recurrence: Recurrence, chunking: Chunking, given: steps.Arrays
    ) -> None:
        assert loop.control.length
        self.loop, self.recurrence, self.chunking, self.given = loop, recurrence, chunking, given
        self.steps = loop.control.length
        self.chunks = ceil_div(self.steps, chunking.length)
        self.padding = self.chunks * chunking.length - self.steps
        counts = (
            lax.iota(jnp.int32, self.steps + self.padding) - self.padding * loop.control.reverse
        )
        xs = [self._in_order(self._padded(given[x])) for x in loop.xs.values()]
        self.inputs: _Inputs = jax.tree.map(self._chunked, _Inputs(counts, xs))

    def outputs(self) -> list[Array]:
        loop, state = self.loop, self.recurrence.state
        if not loop.ys and len(state) == len(loop.carries):
            ends = self._starts(only_end=True)
            return [ends[carry][0] for carry in loop.carries]
        starts = self._starts(only_end=False) if state else {}
        for carry in (carry for carry in loop.carries if carry not in starts):
            init = self.given[carry.init]
            first = jnp.zeros_like(init) if carry in self.recurrence.totals else init
            starts[carry] = lax.broadcast(first, [self.chunks])
        step = jax.vmap(partial(self._step, loop.carries, [y.element for y in loop.ys]))
        finals, ys = lax.scan(step, [starts[carry] for carry in loop.carries], self.inputs)
        return [*map(self._final, loop.carries, finals), *map(self._joined, ys)]

    def _final(self, carry: Carried, ends: Array) -> Array:
        if carry not in self.recurrence.totals:
            return ends[-1]
        total = wide(self.given[carry.init]) + lax.reduce_sum(wide(ends), [0])
        return total.astype(ends.dtype)

    # ---- From time to [step of a chunk, chunk] and back. All of these are views. ----

    def _padded(self, x: Array) -> Array:
        """At the end in either direction, so that chunks stay aligned in memory."""
        if not self.padding:
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):  # a key has no zero
            return lax.concatenate([x, x[: self.padding]], 0)
        return jnp.pad(x, [(0, self.padding), *[(0, 0)] * (x.ndim - 1)])

    def _in_order(self, x: Array) -> Array:
        return lax.rev(x, [0]) if self.loop.control.reverse else x

    def _chunked(self, x: Array) -> Array:
        return jnp.swapaxes(x.reshape(self.chunks, self.chunking.length, *x.shape[1:]), 0, 1)

    def _joined(self, y: Array) -> Array:
        return self._in_order(jnp.swapaxes(y, 0, 1).reshape(-1, *y.shape[2:]))[: self.steps]

    # ---- One step of one chunk ----

    def _arrays(self, at: _Inputs) -> dict[Var, Array]:
        return {**self.given, self.loop.control.count: at.number, **dict(zip(self.loop.xs, at.xs))}

    def _unless_padding(self, at: _Inputs, new: T, old: T) -> T:
        is_real = at.number >= 0 if self.loop.control.reverse else at.number < self.steps
        return _select(is_real, new, old) if self.padding else new

    def _step(
        self, carries: Sequence[Carried], ys: Sequence[Var], state: list[Array], at: _Inputs
    ) -> tuple[list[Array], list[Array]]:
        arrays = self._arrays(at) | {c.current: x for c, x in zip(carries, state, strict=True)}
        results = steps.evaluated(self.loop, arrays, [*(carry.next for carry in carries), *ys])
        return self._unless_padding(at, results[: len(carries)], state), results[len(carries) :]

    def _extended(self, system: System, so_far: _Map, at: _Inputs) -> _Map:
        """Columns go through the step itself. In `h + a * (x - h)`, `1 - a` would lose digits."""
        wanted = steps.coefficients_of(system)
        coefficients = dict(zip(wanted, steps.evaluated(self.loop, self._arrays(at), wanted)))
        offset, linear_part = jax.linearize(
            partial(steps.wide_step, system, coefficients), so_far.offset
        )
        linear = [linear_part(column) for column in so_far.linear]
        entries = (part for x in chain(*linear) for part in stretches.parts(x))
        squares = reduce(lax.add, (lax.mul(x, x) for x in entries), so_far.linear_squares)
        magnitudes = reduce(lax.add, stretches.magnitudes(offset), so_far.offset_magnitudes)
        extended = _Map(linear, offset, squares, magnitudes)
        return self._unless_padding(at, extended, so_far)

    # ---- The state that each chunk starts from ----

    def _maps(self) -> list[_Map]:
        systems = self.recurrence.systems

        def step(so_far: list[_Map], at: _Inputs) -> tuple[list[_Map], None]:
            return [self._extended(*pair, at) for pair in zip(systems, so_far, strict=True)], None

        def unchanged(system: System) -> _Map:
            like = jnp.zeros((self.chunks, *system.lanes), wide_dtype(system.dtype))
            first = stretches.identity(system.order, like)
            none = jnp.zeros_like(like.real)
            return _Map(first.linear, first.offset, none + 1, none)

        return lax.scan(jax.vmap(step), [*map(unchanged, systems)], self.inputs)[0]

    def _starts(self, only_end: bool) -> dict[Carried, Array]:
        """Of each chunk, or else only of one that would follow the last."""
        found, verdicts = list[Array](), list[Array]()
        for system, maps in zip(self.recurrence.systems, self._maps(), strict=True):
            init = steps.as_vector(system, (wide(self.given[c.init]) for c in system.carries))
            first, each = stretches.with_error([], init), stretches.with_error(*maps[:2])
            states, end = stretches.scanned(first, each, self.chunking.fan_in)
            wanted = [x[None] for x in end.offset] if only_end else states.offset
            carries = jax.vmap(partial(steps.as_carries, system))(wanted)
            found += (x.astype(system.dtype) for x in carries)
            peaks = Peaks(lax.sqrt(maps.linear_squares), maps.offset_magnitudes)
            verdicts.append(stretches.is_trusted(states, peaks, system.dtype))
        numbers = (
            jnp.full(1, self.chunks, jnp.int32) if only_end else lax.iota(jnp.int32, self.chunks)
        )
        starts = self._unless_trusted(reduce(operator.and_, verdicts), found, numbers)
        return dict(zip(self.recurrence.state, starts, strict=True))

    def _unless_trusted(self, is_trusted: Array, found: list[Array], numbers: Array) -> list[Array]:
        """The starts of the chunks with these numbers. Each runs all the chunks before its own."""
        state = self.recurrence.state

        def advance(chunk: Array, number: Array, start: list[Array]) -> list[Array]:
            own = lambda x: lax.dynamic_index_in_dim(x, chunk, 1, keepdims=False)
            end, _ = lax.scan(partial(self._step, state, ()), start, jax.tree.map(own, self.inputs))
            return _select(chunk < number, end, start)

        def step(now: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            return now[0] + 1, jax.vmap(partial(advance, now[0]))(numbers, now[1])

        inits = [lax.broadcast(self.given[carry.init], numbers.shape) for carry in state]
        first = jnp.where(is_trusted, jnp.int32(self.chunks), jnp.int32(0))
        start = first, _select(is_trusted, found, inits)
        return lax.while_loop(lambda now: now[0] < self.chunks, step, start)[1]


def _select(which: Array, chosen: T, otherwise: T) -> T:
    selected: T = jax.tree.map(partial(lax.select, which), chosen, otherwise)
    return selected
