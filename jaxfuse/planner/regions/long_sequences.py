"""Cuts a strand of few long sequences into chunks, which are then many short ones.

Each running result becomes three steps: the total of each chunk, a running result over those, and
one within each chunk, combined with the total of all before it. The terms are read twice, and no
block ever waits for another.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir.powers import ceil_div
from jaxfuse.planner.graph.nodes import Graph, Node
from jaxfuse.planner.regions.cutout import Arrays, Cutout, compute
from jaxfuse.planner.regions.monoids import monoid_in, needs_its_order
from jaxfuse.planner.rules.running import RUNNING, Running


def cut_into_chunks(strand: Cutout, seed: Running, chunk: int) -> Graph:
    chunks = _Chunks(seed.axis, seed.length, chunk)

    def chunked(operands: Arrays) -> list[Array]:
        arrays = {var: chunks.cut(x) for var, x in operands.items()}
        for node in strand.members:
            if node.kind in RUNNING:
                arrays[node.output] = chunks.running(node, arrays[node.inputs[0]])
            else:
                compute(node, arrays)
        return [
            *(chunks.joined(arrays[var]) for var in strand.stored),
            *(chunks.total(node, arrays[node.inputs[0]]) for node in strand.totals),
        ]

    return strand.filled(strand.filling(chunked))


@dataclass(frozen=True)
class _Chunks:
    """The chunks lie along `axis`, and the elements of each along the next."""

    axis: int
    length: int
    chunk: int

    @property
    def count(self) -> int:
        return ceil_div(self.length, self.chunk)

    @property
    def excess(self) -> int:
        return self.count * self.chunk - self.length

    def cut(self, x: Array) -> Array:
        if not x.shape or x.shape[self.axis] == 1:
            return lax.expand_dims(x, [self.axis]) if x.shape else x
        if self.excess:  # with ones, since a division by zero takes a slow path
            x = self._padded(x, lax.full_like(x, 1, shape=()), 0, self.excess)
        return x.reshape(*x.shape[: self.axis], self.count, self.chunk, *x.shape[self.axis + 1 :])

    def joined(self, x: Array) -> Array:
        whole = lax.collapse(x, self.axis, self.axis + 2)
        return lax.slice_in_dim(whole, 0, self.length, axis=self.axis) if self.excess else whole

    def running(self, node: Node, x: Array) -> Array:
        monoid, reverse, inner = monoid_in(node), Running(node).reverse, self.axis + 1
        terms = x.astype(monoid.identity.dtype)
        terms = self._masked(terms, monoid.identity) if reverse else terms
        (within,) = compat.rebind(node.eqn, [terms], axis=inner)
        if needs_its_order(node):
            totals = lax.index_in_dim(within, 0 if reverse else self.chunk - 1, inner, False)
        else:
            totals = monoid.reduce(terms, [inner])
        (so_far,) = compat.rebind(node.eqn, [totals])
        shift = (-1, 1) if reverse else (1, -1)
        before = self._padded(so_far, lax.full_like(so_far, monoid.identity, shape=()), *shift)
        return monoid.combine(lax.expand_dims(before, [inner]), within).astype(x.dtype)

    def total(self, node: Node, x: Array) -> Array:
        monoid = monoid_in(node)
        parts = monoid.reduce(self._masked(x, monoid.identity), [self.axis + 1])
        return compat.rebind(node.eqn, [parts])[0]

    def _masked(self, x: Array, identity: np.ndarray) -> Array:
        """So that what lies past the end changes no total."""
        if not self.excess:
            return x
        index = jnp.int32 if self.count * self.chunk < 1 << 31 else jnp.int64
        number, within = (lax.broadcasted_iota(index, x.shape, self.axis + d) for d in (0, 1))
        return jnp.where(number * self.chunk + within < self.length, x, identity)

    def _padded(self, x: Array, value: Array, low: int, high: int) -> Array:
        widths = [(low, high, 0) if d == self.axis else (0, 0, 0) for d in range(x.ndim)]
        return lax.pad(x, value, widths)
