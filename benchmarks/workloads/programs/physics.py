"""Fields on grids, and particles."""

import jax.numpy as jnp
from jax import lax, vmap

from benchmarks.workloads.programs.common import laplacian, program


def burgers(cells):
    def solve(u):
        def step(u, _):
            right, left = jnp.roll(u, -1), jnp.roll(u, 1)
            return u - 0.1 * (right**2 - left**2) / 4 + 0.2 * (right - 2 * u + left), None

        return lax.scan(step, u, length=1000)[0]

    return program(
        f"burgers_{cells}", vmap(solve), lambda d, s: (d.normal(s(256, 2), s(cells, 128)),)
    )


def heat_128(u):
    def step(_, u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    return lax.fori_loop(0, 2000, step, u)


def wave_1024(c2, source):
    def step(state, pulse):
        old, u = state
        new = (2 * u - old + c2 * laplacian(u)).at[8, 8].add(pulse)
        return (u, new), new[2]

    return lax.scan(step, (jnp.zeros_like(c2),) * 2, source)[1]


def gray_scott_256(u, v):
    def step(_, state):
        u, v = state
        reaction = u * v * v
        return u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(
            v
        ) + reaction - 0.1 * v

    return lax.fori_loop(0, 500, step, (u, v))


def leapfrog(x, v, steps):
    def acceleration(x):
        r = x[None] - x[:, None]
        return jnp.sum(r * (jnp.sum(r * r, -1, keepdims=True) + 0.1) ** -1.5, 1) / len(x)

    def step(_, state):
        x, v = state
        x += 0.001 * v
        v += 0.002 * acceleration(x)
        return x + 0.001 * v, v

    return lax.fori_loop(0, steps, step, (x, v))


def nbody(problems, bodies):
    make = lambda d, s: tuple(
        d.normal(s(problems, min(problems, 2)), s(bodies, min(bodies, 40)), 3) for _ in "xv"
    )
    return program(f"nbody_{bodies}", vmap(lambda x, v: leapfrog(x, v, 300)), make)


PROGRAMS = [
    program("heat_128", heat_128, lambda d, s: (d.normal(s(128, 16), s(128, 16)),)),
    program(
        "wave_1024",
        wave_1024,
        lambda d, s: (d.uniform(0.1, 0.3, s(1024, 16), s(1024, 16)), d.normal(s(1000, 20))),
    ),
    program(
        "gray_scott_256",
        gray_scott_256,
        lambda d, s: (
            d.uniform(0.4, 1, s(256, 16), s(256, 16)),
            d.uniform(0, 0.3, s(256, 16), s(256, 16)),
        ),
    ),
    burgers(256),
    burgers(4096),
    nbody(1024, 32),
    nbody(1, 1024),
]
