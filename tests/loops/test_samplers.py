"""JAX's samplers and special functions, which have loops inside: JAX's values, and none left."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random, vmap
from jax.scipy import special

import jaxfuse
from common import slow
from loops.loop_checks import LANES, assert_all_loops_fuse, assert_same, loops_left, uniform

pytestmark = pytest.mark.jax_facing

KEYS = np.arange(2 * LANES, dtype=np.uint32).reshape(LANES, 2)
A, B, X = uniform(0.2, 6, LANES), uniform(0.5, 4, 1, LANES)[0], uniform(0.02, 0.98, LANES, 1)[:, 0]
WEIGHTS = np.float32([0.1, 0.3, 0.05, 0.25, 0.2, 0.1])

SAMPLERS = {  # each draws an array like its parameter
    "gamma": random.gamma,
    "loggamma": random.loggamma,
    "beta": lambda key, a: random.beta(key, a, 2.0),
    "dirichlet": lambda key, a: random.dirichlet(key, a[..., None] * jnp.arange(1, 4))[..., 1],
    "poisson": lambda key, a: random.poisson(key, 5 * a),  # by both of its methods
    "binomial": lambda key, a: random.binomial(key, jnp.floor(10 * a), 0.4),
    "choice": lambda key, a: random.choice(key, 6, a.shape),
    "weighted": lambda key, a: random.choice(key, 6, a.shape, p=WEIGHTS ** a.mean()),
    "distinct": lambda key, a: random.choice(key, 6, (3,), replace=False)[2] + a,
    "categorical": lambda key, a: random.categorical(key, a[..., None] * WEIGHTS),
}


def alone(samplers):
    return lambda keys, a: [sample(keys[0], a) for sample in samplers]


def for_each_lane(samplers):
    return vmap(lambda key, a: [sample(key, a) for sample in samplers])


def in_a_simulation(samplers):
    def step(a, key):
        samples = [sample(key, a) for sample in samplers]
        return 3 + 2 * jnp.sin(a + sum(samples) / 64), samples

    return vmap(lambda key, a: lax.scan(step, a, random.split(key, 3)))


@pytest.mark.parametrize("around", [alone, for_each_lane, in_a_simulation])
def test_no_sampler_leaves_a_loop_to_xla(around):
    for name, sample in SAMPLERS.items():
        assert not loops_left(jaxfuse.explain(around([sample]), KEYS, A)), name


DRAWN = {  # JAX takes a second to compile one, so each is compared in one setting
    around.__name__: around([SAMPLERS[name] for name in names.split()])
    for around, names in [
        (alone, "gamma poisson choice"),
        (for_each_lane, "loggamma binomial"),
        (in_a_simulation, "dirichlet weighted distinct categorical"),
    ]
}


@pytest.mark.parametrize("name", DRAWN)
def test_the_samples_are_those_of_jax(name, backend, launches):
    assert_all_loops_fuse(launches, DRAWN[name], KEYS, A)


def test_one_key_draws_for_a_matrix_in_a_step(backend, launches):
    def function(keys, a):
        step = lambda a, key: (0.5 + 3 * random.dirichlet(key, a), None)
        return lax.scan(step, a[:, None] * WEIGHTS[:3] + 1, keys[:2])[0]

    assert_all_loops_fuse(launches, function, KEYS, A)


@pytest.mark.parametrize(("span", "steps"), [(1, 250), (10, 100), (1.7, 170)])
def test_a_key_made_of_the_time_gets_the_bits_of_jax(span, steps, backend, launches):
    @vmap
    def walk(key):
        def step(state):
            n, steps, total = state
            time = span * (n.astype(np.float32) / steps.astype(np.float32))
            noise = random.bits(random.fold_in(key, lax.bitcast_convert_type(time, np.int32)))
            return n + 1, steps, total ^ noise

        return lax.while_loop(lambda s: s[0] < 20, step, (0, jnp.int32(steps), jnp.uint32(0)))[2]

    assert_all_loops_fuse(launches, walk, KEYS)


def test_a_time_that_goes_into_a_key_still_ties_with_an_equal_one(backend, launches):
    time = lambda n: 1.7 * (n.astype(np.float32) / 170)

    @vmap
    def walk(key, steps):
        def step(state):
            n, now, total = state
            noise = random.bits(random.fold_in(key, lax.bitcast_convert_type(now, np.int32)))
            return n + 1, time(n + 1), total ^ noise

        end = time(steps)
        return lax.while_loop(lambda s: s[1] < end, step, (0, 0.0, jnp.uint32(0)))[::2]

    assert_all_loops_fuse(launches, walk, KEYS, np.arange(LANES, dtype=np.int32) % 64)


def with_gradients(function, argnums=0):
    def summed(*args):
        values = function(*args)
        return values.sum(), values

    return jax.grad(summed, argnums, has_aux=True)


def series(a, b, x):
    return [
        with_gradients(special.gammainc, (0, 1))(a, b),
        special.gammaincc(a, b),
        with_gradients(special.betainc, 2)(a, b, x),
        with_gradients(lambda z: special.bessel_jn(z, v=2, n_iter=16))(a + 1),
    ]


@pytest.mark.parametrize("backend", ["kernels", slow("numpy")], indirect=True)
def test_functions_that_are_series(backend, launches):
    assert_all_loops_fuse(launches, series, A, B, X)


FITTED = np.concatenate([4 * A, -2 * X - 0.3])


def fits(x):
    return [with_gradients(f)(x) for f in (special.digamma, special.i0e, special.i1e)]


def test_functions_that_are_ops_are_one_kernel(backend, launches):
    assert_same(jaxfuse.fuse(fits), fits, FITTED)
    assert len(launches) == 1
    assert not jaxfuse.explain(fits, FITTED).left_to_xla
