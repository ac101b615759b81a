"""Filters and decoders of state-space models."""

import jax
import jax.numpy as jnp
from jax import lax, random, vmap
from jax.scipy import special

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import exact, program


def kalman(n, m):
    def log_likelihood(F, H, ys):
        Q, R = 0.1 * jnp.eye(n), 0.5 * jnp.eye(m)

        def step(state, y):
            total, mean, P = state
            S = H @ P @ H.T + R
            total += jax.scipy.stats.multivariate_normal.logpdf(y, H @ mean, S)
            K = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(S, lower=True), H @ P).T
            mean, P = mean + K @ (y - H @ mean), P - K @ S @ K.T
            P = (P + P.T) / 2
            return (total, F @ mean, F @ P @ F.T + Q), mean

        (total, _, _), means = lax.scan(step, (f32(0), jnp.zeros(n), jnp.eye(n)), ys)
        return total, means

    def make(d, s):
        return (
            0.8 * jnp.eye(n) + 0.1 / n**0.5 * d.normal(n, n),
            d.normal(m, n) / n**0.5,
            d.normal(s(1024, 3), s(500, 20), m),
        )

    return program(f"kalman_{n}", exact(vmap(log_likelihood, (None, None, 0))), make)


def hmm_forward(A, log_likelihoods):
    def step(state, ll):
        total, predicted = state
        top = ll.max()
        p = predicted * jnp.exp(ll - top)
        norm = p.sum()
        return (total + jnp.log(norm) + top, A.T @ (p / norm)), p / norm

    (total, _), filtered = lax.scan(step, (f32(0), jnp.ones(len(A)) / len(A)), log_likelihoods)
    return total, filtered


def hmm_viterbi(A, log_likelihoods):
    def backward(best, t):
        scores = jnp.log(A) + best + log_likelihoods[t + 1]
        return scores.max(1), scores.argmax(1)

    best, choices = lax.scan(
        backward, jnp.zeros(len(A)), jnp.arange(len(log_likelihoods) - 1), reverse=True
    )
    first = jnp.argmax(log_likelihoods[0] + best)
    return lax.scan(lambda state, choice: (choice[state],) * 2, first, choices)[1]


def hmm(fn, k, flips=False):
    make = lambda d, s: (jax.nn.softmax(d.normal(k, k)), d.normal(s(256, 3), s(1000, 20), k))
    return program(f"{fn.__name__}_{k}", exact(vmap(fn, (None, 0))), make, flips=flips)


def particle_filter(key, particles, ys):
    def step(x, inputs):
        key, y = inputs
        move, pick = random.split(key)
        x = 0.9 * x + 0.4 * random.normal(move, x.shape)
        log_w = jax.scipy.stats.norm.logpdf(y, 0, jnp.exp(x / 2))
        grid = (random.uniform(pick) + jnp.arange(len(x))) / len(x)
        ancestors = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_w)), grid)
        return x[jnp.minimum(ancestors, len(x) - 1)], special.logsumexp(log_w) - jnp.log(len(x))

    return lax.scan(step, particles, (random.split(key, len(ys)), ys))[1].sum()


PROGRAMS = [
    program(
        "particle_filter",
        particle_filter,
        lambda d, s: (d.key(), d.normal(s(4096, 200)), d.normal(s(200, 4))),
    ),
    kalman(16, 8),
    hmm(hmm_forward, 32),
    hmm(hmm_forward, 64),
    hmm(hmm_viterbi, 32, flips=True),
]
