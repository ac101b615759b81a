"""Rejection samplers, special functions and tables."""

import jax.numpy as jnp
from jax import lax, random
from jax.scipy import special

from benchmarks.workloads.programs.common import program


def rates(low, high, full=1 << 20):
    return lambda d, s: (d.key(), d.uniform(low, high, s(full, 24)))


def random_poisson(key, lam):
    return random.poisson(key, lam)


def random_gamma(key, a):
    return random.gamma(key, a)


def special_args(*ranges, full=1 << 22):
    return lambda d, s: tuple(d.uniform(low, high, s(full, 12)) for low, high in ranges)


def special_gammainc(a, x):
    return special.gammainc(a, x)


def special_digamma_i0e(a, x):
    return special.digamma(a) + jnp.log(special.i0e(x)) + special.gammaln(a)


def interp_table(x, xp, fp):
    return jnp.interp(x, xp, fp)


def ode_with_table(v, speeds, drag):
    step = lambda v, _: (v + 0.01 * (9.81 - jnp.interp(v, speeds, drag) * v * v), None)
    return lax.scan(step, v, length=500)[0]


PROGRAMS = [
    program("random_poisson", random_poisson, rates(0.5, 40), flips=True),
    program("random_gamma", random_gamma, rates(0.3, 8), flips=True),
    program("special_gammainc", special_gammainc, special_args((0.5, 9), (0.1, 15))),
    program(
        "special_digamma_i0e", special_digamma_i0e, special_args((0.5, 9), (0.1, 15), full=1 << 26)
    ),
    program(
        "interp_table",
        interp_table,
        lambda d, s: (
            d.uniform(0, 1, s(1 << 24, 20)),
            jnp.sort(d.uniform(0, 1, s(1000, 200))),
            d.normal(s(1000, 200)),
        ),
    ),
    program(
        "ode_with_table",
        ode_with_table,
        lambda d, s: (
            d.uniform(20, 40, s(65536, 3)),
            jnp.linspace(0, 50, 200),
            d.uniform(0.01, 0.02, 200),
        ),
    ),
]
