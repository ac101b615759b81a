"""Seeded random loops, on integers so that any difference from JAX is a fault."""

import functools
import random

import jax.numpy as jnp
import pytest
from jax import lax, vmap

from loops.loop_checks import LANES, assert_fuses, integers

# Each makes a vector of three from two such vectors and the step's number.
MOVES = [
    lambda a, b, i: a + b,
    lambda a, b, i: a * b - i,
    lambda a, b, i: jnp.where(a > b, a, b >> 1),
    lambda a, b, i: jnp.array([a[2], b[0], a[1] ^ b[1]]),
    lambda a, b, i: jnp.roll(a, 1) - b[::-1],
    lambda a, b, i: a.at[i % 4].set(b[i % 3]),
    lambda a, b, i: a.at[b[0] % 3].add(b[a[0] % 3]),
    lambda a, b, i: jnp.outer(a, b) @ a + 1,
    lambda a, b, i: a - b.sum() + jnp.argmax(a),
    lambda a, b, i: jnp.sort(a) + jnp.cumsum(b),
    lambda a, b, i: lax.cond(i % 2 == 0, lambda: a + 1, lambda: b),
    lambda a, b, i: lax.switch(a[0] % 3, [jnp.add, jnp.subtract, jnp.minimum], a, b),
    lambda a, b, i: lax.fori_loop(0, b[0] % 4, lambda k, a: 3 * a + k, a),
    lambda a, b, i: lax.scan(lambda c, x: (c + x, c), b[0], a, reverse=True)[1],
]


@functools.cache
def random_loop(seed):
    draw = random.Random(seed)
    program = [(draw.choice(MOVES), draw.randrange(3 + n)) for n in range(5)]
    form = draw.choice(["scan", "reverse", "fori", "bounded_apart"])

    def step(state, x, i):
        vectors = [*state, x]
        for move, other in program:
            vectors.append(move(vectors[-1], vectors[other], i))
        return (vectors[-1] + state[1], vectors[-3] ^ state[0]), vectors[-2]

    def indexed(i, carry):
        state, xs, ys = carry
        state, y = step(state, xs[i] + ys[i - 1], i)
        return state, xs, ys.at[i].set(y)

    def loop(xs):
        state, steps = (xs[0], xs[1]), jnp.arange(len(xs))
        if form in ("scan", "reverse"):
            return lax.scan(lambda s, x: step(s, *x), state, (xs, steps), reverse=form == "reverse")
        end = len(xs) if form == "fori" else xs[0, 0] % len(xs)
        return lax.fori_loop(0, end, indexed, (state, xs, -xs))[::2]

    axis = draw.randrange(3)
    shape = [7, 3]
    shape.insert(axis, LANES)
    return vmap(loop, axis), integers(-99, 99, *shape)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_body(seed, backend, launches):
    assert_fuses(launches, *random_loop(seed))
