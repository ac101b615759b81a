"""Loops of each family that needs a team, and teams to run them on."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from loops.loop_checks import (
    integers,
    normal,
    uniform,
)

PROBLEMS, TIME = 3, 11


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / math.sqrt(shape[-2])


def lstm(w_x, w_h, xs):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w_x + h @ w_h, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], len(w_h))),) * 2, xs)[1]


def lstm_args(units, problems=PROBLEMS, inputs=6, time=TIME):
    return weights(inputs, 4 * units), weights(units, 4 * units), normal(time, problems, inputs)


def masked_backwards(w, xs, lengths):
    def step(h, tx):
        new = h @ w + tx[1]
        new = jnp.tanh((new - new.mean(1, keepdims=True)) / new.std(1, keepdims=True))
        return (jnp.where((tx[0] < lengths)[:, None], new, h),) * 2

    return lax.scan(step, jnp.zeros_like(xs[0]), (jnp.arange(len(xs)), xs), reverse=True)


@functools.partial(jax.vmap, in_axes=(None, 0))
def viterbi(moves, scores):
    def step(best, score):
        paths = best[:, None] + moves
        return paths.max(0) + score, paths.argmax(0)

    best, choices = lax.scan(step, scores[0], scores[1:])
    return lax.scan(lambda at, row: (row[at], at), best.argmax(), choices, reverse=True)


@jax.vmap
def delta_rule(keys, values):
    def step(memory, kv):
        memory = 0.9 * memory + jnp.outer(kv[0], kv[1] - kv[0] @ memory)
        return memory, (memory @ kv[1], memory.max(0))

    return lax.scan(step, jnp.zeros((keys.shape[1], values.shape[1])), (keys, values))


@jax.vmap
def kalman(move, look, ys):
    def step(state, y):
        mean, spread = state
        factor = jax.scipy.linalg.cho_factor(look @ spread @ look.T + jnp.eye(len(y)), lower=True)
        gain = jax.scipy.linalg.cho_solve(factor, look @ spread).T
        mean, spread = mean + gain @ (y - look @ mean), spread - gain @ look @ spread
        return (move @ mean, move @ spread @ move.T + jnp.eye(len(mean))), mean

    return lax.scan(step, (jnp.zeros(len(move)), jnp.eye(len(move))), ys)[1]


@jax.vmap
def two_stage_diffusion(u):
    def slope(u):
        return (jnp.roll(u, 1) - 2 * u + jnp.pad(u[1:], (0, 1))) / 5

    return lax.scan(lambda u, _: ((u + slope(u + slope(u) / 2)).at[0].set(1), u[7]), u, length=TIME)


@jax.vmap
def bodies(x):
    def step(_, x):
        apart = x[None] - x[:, None]
        return x + 0.01 * (apart * ((apart**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)

    return lax.fori_loop(0, TIME, step, x)


@functools.partial(jax.vmap, in_axes=(0, None, 0))
def rollout(hidden, readout, state):
    def step(state, _):
        push = jnp.tanh(jnp.tanh(state @ hidden) @ readout)
        return lax.cond(push[0] > 0, lambda: 0.9 * state + push, lambda: jnp.sin(state)), push[0]

    return lax.scan(step, state, length=TIME)


@functools.partial(jax.vmap, in_axes=(None, 0))
def likelihood_ascent(data, w):
    slope = jax.grad(lambda w: -jax.nn.softplus(data @ w).mean())
    return lax.fori_loop(0, TIME, lambda _, w: w + slope(w), w)


@functools.partial(jax.vmap, in_axes=(None, 0))
def value_iteration(moves, payoff):
    def improve(state):
        value = jnp.maximum(0.5 * moves @ state[0] + payoff, 0)
        return value, jnp.abs(value - state[0]).max(), state[2] + 1

    start = jnp.zeros_like(payoff), jnp.float32(1), 0
    return lax.while_loop(lambda state: state[1] > 0.01, improve, start)[::2]


def rows_from(w, first):
    """A large carry that is written a row at a time, and read back."""

    def step(i, rows):
        return rows.at[i].set(jnp.tanh(rows[i - 1] @ w + rows[i // 2]))

    return lax.fori_loop(1, 40, step, jnp.zeros((40, len(first))).at[0].set(first))


def stochastic(n):
    return np.asarray(jax.nn.softmax(normal(n, n)))


# No extent is a power of two, so that every team has slots past the end.
FAMILIES = {
    "lstm": (lstm, lstm_args(13)),
    "masked": (
        masked_backwards,
        (weights(21, 21), normal(TIME, PROBLEMS, 21), integers(0, TIME, PROBLEMS)),
    ),
    "viterbi": (viterbi, (normal(19, 19), normal(PROBLEMS, TIME, 19) - 9)),
    "matrix": (delta_rule, (normal(PROBLEMS, TIME, 10) / 4, normal(PROBLEMS, TIME, 14))),
    "kalman": (
        kalman,
        (weights(PROBLEMS, 9, 9) / 2, normal(PROBLEMS, 3, 9) / 3, normal(PROBLEMS, TIME, 3)),
    ),
    "stencil": (two_stage_diffusion, (normal(PROBLEMS, 75),)),
    "pairs": (bodies, (normal(PROBLEMS, 11, 3),)),
    "rollout": (rollout, (weights(PROBLEMS, 3, 22), weights(22, 3), normal(PROBLEMS, 3))),
    "long_sum": (likelihood_ascent, (normal(150, 6), normal(PROBLEMS, 6))),
    "while": (value_iteration, (stochastic(25), normal(5, 25) * uniform(0.1, 9, 5, 1))),
    "history": (jax.vmap(rows_from), (weights(PROBLEMS, 18, 18), normal(PROBLEMS, 18))),
}
# The two sides of each, and its blocks.
TEAMS = {
    "part of a warp": (4, 2, 1),
    "warp": (32, 1, 1),
    "block": (24, 4, 1),
    "cluster": (32, 4, 2),
}


def repeated(step):
    return lambda u, *rest: lax.fori_loop(0, 3, lambda _, u: jnp.sin(step(u, *rest)), u)


def trained(function, parameters):
    def loss(parameters, rest):
        return sum(jnp.mean(y**2) for y in jax.tree.leaves(function(*parameters, *rest)))

    return lambda *args: jax.value_and_grad(loss)(args[:parameters], args[parameters:])


def shapes_of(units, problems):
    shapes = (16, 4 * units), (units, 4 * units), (100, problems, 16)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
