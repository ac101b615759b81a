"""Ensembles of ordinary and stochastic differential equations."""

import jax
import jax.numpy as jnp
from jax import vmap

from benchmarks.workloads.programs.common import exact, keys, program


def lotka(t, y, p):
    return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def lotka_args(full):
    return lambda d, s: (d.uniform(0.8, 1.5, s(full, 3), 2), d.uniform(0.8, 1.4, s(full, 3), 4))


def lotka_solve(y0, p, solver="Tsit5", adaptive=True, **options):
    import diffrax as dx

    if adaptive:
        options["stepsize_controller"] = dx.PIDController(rtol=1e-5, atol=1e-6)
    return dx.diffeqsolve(
        dx.ODETerm(lotka), getattr(dx, solver)(), 0.0, 10.0, 0.05, y0, p, **options
    ).ys


def diffrax_fixed(y0, p):
    return vmap(lambda y, p: lotka_solve(y, p, adaptive=False))(y0, p)


def diffrax_adaptive(y0, p):
    return vmap(lotka_solve)(y0, p)


def diffrax_saveat(y0, p):
    import diffrax as dx

    saveat = dx.SaveAt(ts=jnp.linspace(0, 10, 100))
    return vmap(lambda y, p: lotka_solve(y, p, "Dopri5", saveat=saveat))(y0, p)


def diffrax_grad(y0, p):
    return vmap(jax.grad(lambda p, y: jnp.sum(lotka_solve(y, p) ** 2)))(p, y0)


@exact
def diffrax_stiff(scale):
    import diffrax as dx

    def robertson(t, y, k):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def solve(k):
        controller = dx.PIDController(rtol=1e-4, atol=1e-7)
        y0 = jnp.array([1.0, 0.0, 0.0])
        return dx.diffeqsolve(
            dx.ODETerm(robertson),
            dx.Kvaerno5(),
            0.0,
            10.0,
            2e-4,
            y0,
            k,
            stepsize_controller=controller,
        ).ys

    return vmap(solve)(scale * jnp.array([0.04, 3e7, 1e4]))


def ornstein(path, y0):
    import diffrax as dx

    drift, noise = (
        dx.ODETerm(lambda t, y, _: 1 - y),
        dx.ControlTerm(lambda t, y, _: 0.3 * jnp.cos(y), path),
    )
    return dx.diffeqsolve(dx.MultiTerm(drift, noise), dx.Euler(), 0.0, 1.0, 1 / 128, y0).ys


def diffrax_sde_tree(key, y0):
    import diffrax as dx

    return vmap(lambda k, y: ornstein(dx.VirtualBrownianTree(0.0, 1.0, 1e-3, (), k), y))(key, y0)


def lotka_odeint(y0, p):
    from jax.experimental.ode import odeint

    return odeint(
        lambda y, t, p: lotka(t, y, p), y0, jnp.linspace(0, 10, 50), p, rtol=1e-5, atol=1e-6
    )


@exact
def odeint_grad(y0, p):
    return vmap(jax.grad(lambda p, y: jnp.mean(lotka_odeint(y, p) ** 2)))(p, y0)


PROGRAMS = [
    program("diffrax_fixed", diffrax_fixed, lotka_args(65536), needs=("diffrax",)),
    program("diffrax_adaptive", diffrax_adaptive, lotka_args(65536), needs=("diffrax",)),
    program("diffrax_saveat", diffrax_saveat, lotka_args(16384), needs=("diffrax",)),
    program("diffrax_grad", diffrax_grad, lotka_args(4096), needs=("diffrax",)),
    program(
        "diffrax_stiff",
        diffrax_stiff,
        lambda d, s: (d.uniform(0.5, 1.5, s(4096, 2), 3),),
        needs=("diffrax",),
    ),
    program(
        "diffrax_sde_tree",
        diffrax_sde_tree,
        lambda d, s: (keys(d, s(65536, 3)), d.normal(s(65536, 3))),
        needs=("diffrax",),
    ),
    program("odeint_grad", odeint_grad, lotka_args(4096)),
]
