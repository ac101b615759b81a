"""Roots, fits and linear solves."""

import jax.numpy as jnp
from jax import vmap

from benchmarks.workloads.programs.common import exact, laplacian, program


def kepler(anomaly, args):
    return anomaly - args[1] * jnp.sin(anomaly) - args[0]


def kepler_args(d, s):
    return d.uniform(0.1, 3, s(1 << 20, 5)), d.uniform(0, 0.7, s(1 << 20, 5))


def optx_newton(mean, e):
    import optimistix as optx

    return vmap(lambda m, e: optx.root_find(kepler, optx.Newton(1e-5, 1e-5), m, (m, e)).value)(
        mean, e
    )


def decay_args(d, s):
    n, t = s(16384, 3), jnp.linspace(0, 4, 32)
    return t, d.uniform(1, 2, n, 1) * jnp.exp(
        -d.uniform(0.7, 1.5, n, 1) * t
    ) + 0.3 + 0.01 * d.normal(n, 32)


def decay_residual(p, data):
    return p[0] * jnp.exp(-p[1] * data[0]) + p[2] - data[1]


@exact
def optx_levenberg(t, ys):
    import optimistix as optx

    solver = optx.LevenbergMarquardt(1e-3, 1e-3)
    fit = lambda y: (
        optx.least_squares(
            decay_residual, solver, jnp.ones(3), (t, y), max_steps=64, throw=False
        ).value
    )
    return vmap(fit)(ys)


def scipy_cg_helmholtz(b):
    from jax.scipy.sparse.linalg import cg

    return cg(lambda u: 0.01 * u - laplacian(u), b, tol=1e-5, maxiter=500)[0]


PROGRAMS = [
    program("optx_newton", optx_newton, kepler_args, needs=("optimistix",)),
    program("optx_levenberg", optx_levenberg, decay_args, needs=("optimistix",)),
    program(
        "scipy_cg_helmholtz", scipy_cg_helmholtz, lambda d, s: (d.normal(s(256, 16), s(256, 16)),)
    ),
]
