"""Bodies as people write them: small matrices, indexing with the counter, random numbers."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random, vmap

from loops.loop_checks import LANES, STEPS, assert_fuses, integers, normal, uniform

pytestmark = pytest.mark.jax_facing

XS = normal(STEPS, LANES)
LONG = 101  # steps whose results no thread could keep in registers


def kalman(measurements, noise):
    move, look = jnp.eye(3) + 0.1 * jnp.eye(3, k=1), jnp.eye(2, 3)

    def step(state, z):
        mean, cov = move @ state[0], move @ state[1] @ move.T + noise * jnp.eye(3)
        gain = cov @ look.T @ jnp.linalg.inv(look @ cov @ look.T + jnp.diag(jnp.array([0.5, 0.2])))
        mean, cov = mean + gain @ (z - look @ mean), (jnp.eye(3) - gain @ look) @ cov
        return (mean, cov), (mean, jnp.trace(cov))

    return lax.scan(step, (jnp.zeros(3), jnp.eye(3)), measurements)[1]


def least_squares(features, targets):
    def step(state, sample):
        (w, p), (x, y) = state, sample
        gain = p @ x / (1 + x @ p @ x)
        return (w + gain * (y - w @ x), p - jnp.outer(gain, x @ p)), None

    return lax.scan(step, (jnp.zeros(3), jnp.eye(3)), (features, targets))[0]


def pendulum(y, damping):
    def rate(y):
        angle, speed = y
        return jnp.array([speed, -jnp.sin(angle) - damping * speed])

    def step(y, _):
        k1 = rate(y)
        k2 = rate(y + 0.05 * k1)
        k3 = rate(y + 0.05 * k2)
        return y + (k1 + 2 * k2 + 2 * k3 + rate(y + 0.1 * k3)) / 60, y

    return lax.scan(step, y, length=STEPS)


def factorizations(matrices):
    def step(x, a):
        lower = jnp.linalg.cholesky(a @ a.T + jnp.eye(3))
        right = lax.linalg.triangular_solve(lower, x[None], lower=True, transpose_a=True)
        x = jnp.linalg.solve(0.3 * a + 3 * jnp.eye(3)[::-1], right[0] + 1)
        return x, (jnp.linalg.cholesky(a[:2, :2] * jnp.eye(2)), jnp.cumsum(jnp.sort(a[0])))

    return lax.scan(step, jnp.ones(3), matrices)


def delay_line(xs, taps):
    def step(line, x):
        line = jnp.roll(line, 1).at[0].set(x)
        return line, line @ taps

    return lax.scan(step, jnp.zeros(taps.shape), xs)[1]


def normalized(xs):
    def step(v, x):
        return (v + x) / jnp.linalg.norm(v + x, axis=-1, keepdims=True), None

    return lax.scan(step, xs[0], xs)[0]


def filled(x):
    def step(i, state):
        h = 0.5 * state[0] + x[i]
        return h, state[1].at[i].set(h)

    return lax.fori_loop(0, len(x), step, (x[0], jnp.zeros_like(x)))[1]


def reads_back(x):
    return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(0.5 * y[i - 1] + x[i]), x)


def partly_filled(x):
    def step(i, state):
        every_other, past_the_end = state
        return every_other.at[2 * i].set(x[i]), past_the_end.at[i + 70].set(x[i])

    return lax.fori_loop(0, len(x) // 2, step, (x + 1, x + 2))


def filled_up_to(x, end):
    return lax.fori_loop(0, end, lambda i, y: y.at[i].set(i * x[i]), -x)


def filled_in_a_branch(x):
    def step(i, y):
        return lax.cond(i % 3 == 0, lambda: y.at[i // 3].set(x[i]), lambda: y)

    return lax.fori_loop(0, len(x), step, -x)


def shared_history(x):
    def step(i, state):
        x, t, times = state
        return x + jnp.sin(t), t + 0.1, times.at[i].set(t)

    return lax.fori_loop(0, LONG, step, (x, 0.0, jnp.ones(LONG + 1)))


def histogram(bins):
    return lax.scan(lambda counts, b: (counts.at[b].add(1), None), jnp.zeros(LONG, int), bins)[0]


def automaton(symbols, table):
    return lax.scan(lambda state, s: (table[state, s], state), symbols[0], symbols)


def walk(key, x):
    def step(state, _):
        key, subkey = random.split(state[0])
        return (key, state[1] ^ random.bits(subkey, x.shape)), None

    return lax.scan(step, (key, x.astype(jnp.uint32)), length=STEPS)[0][1]


def keys_split_beforehand(key, x):
    def step(x, key):
        return x + random.normal(key, x.shape), random.bernoulli(key, 0.3, x.shape)

    return lax.scan(step, x, random.split(key, STEPS))


def rejection(key):
    def draw(state):
        return random.uniform(random.fold_in(key, state[1]), (2,)), state[1] + 1

    return lax.while_loop(lambda state: state[0] @ state[0] > 0.5, draw, (jnp.ones(2), 0))


def seeded(function, make=random.key, lanes=None):
    return lambda seed, *args: function(
        random.split(make(seed), lanes) if lanes else make(seed), *args
    )


BODIES = {
    "kalman": (vmap(kalman), normal(LANES, 3, 2), uniform(0, 0.1, LANES)),
    "least_squares": (vmap(least_squares), normal(LANES, 5, 3), normal(LANES, 5)),
    "rk4": (vmap(pendulum, (0, None)), normal(LANES, 2), 0.1),
    "factorizations": (vmap(factorizations), normal(LANES, 2, 3, 3)),
    "64_values_of_state": (vmap(delay_line, (1, None)), XS[:3], normal(64)),
    "norm": (normalized, normal(STEPS, LANES, 3)),
    "norm_over_threads": (normalized, normal(5, 6, 100)),
    "filled": (filled, normal(LONG, LANES)),
    "filled_under_vmap": (vmap(filled), normal(LANES, LONG)),
    "reads_back": (reads_back, normal(LONG, LANES)),
    "reads_back_under_vmap": (vmap(reads_back), normal(LANES, LONG)),
    "partly_filled": (partly_filled, normal(LONG, LANES)),
    "filled_apart": (vmap(filled_up_to), normal(LANES, LONG), integers(0, LONG, LANES)),
    "filled_in_a_branch": (filled_in_a_branch, normal(LONG, LANES)),
    "shared_history": (shared_history, normal(LANES)),
    "histogram": (vmap(histogram), integers(-5, LONG + 5, LANES, STEPS)),
    "table": (automaton, integers(0, 7, STEPS, LANES), integers(0, 300, 300, 7)),
    "key_carried": (seeded(walk), 3, uniform(0, 9, LANES)),
    "raw_key_for_each_lane": (
        seeded(vmap(walk), jax.random.PRNGKey, LANES),
        3,
        uniform(0, 9, LANES),
    ),
    "keys_split_beforehand": (seeded(keys_split_beforehand), 3, normal(LANES)),
    "rejection": (seeded(vmap(rejection), lanes=LANES), 3),
}


@pytest.mark.parametrize("name", BODIES)
def test_one_kernel(name, backend, launches):
    assert_fuses(launches, *BODIES[name])
