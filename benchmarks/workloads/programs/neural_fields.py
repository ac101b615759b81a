"""A physics-informed network, and volume rendering."""

import itertools

import jax
import jax.numpy as jnp

from benchmarks.workloads.programs.common import dense, program


def pinn_burgers(params, t, x):
    def loss(params):
        def u(t, x):
            h = jnp.array([t, x])
            for w, b in params[:-1]:
                h = jnp.tanh(h @ w + b)
            return (h @ params[-1][0] + params[-1][1])[0]

        def residual(t, x):
            u_x = jax.grad(u, 1)
            return (
                jax.grad(u, 0)(t, x) + u(t, x) * u_x(t, x) - 0.01 / jnp.pi * jax.grad(u_x, 1)(t, x)
            )

        initial = jax.vmap(u, (None, 0))(0.0, x[:256]) + jnp.sin(jnp.pi * x[:256])
        return jnp.mean(jax.vmap(residual)(t, x) ** 2) + jnp.mean(initial**2)

    return jax.value_and_grad(loss)(params)


def pinn_args(d, s):
    n, width = s((65536, 64), (20, 8))
    sizes = [2, width, width, width, width, 1]
    params = [(dense(d, a, b), 0.1 * d.normal(b)) for a, b in itertools.pairwise(sizes)]
    return params, d.uniform(0, 1, n), d.uniform(-1, 1, n)


def volume_render(raw, depths, directions, target):
    def loss(raw):
        gaps = jnp.concatenate([jnp.diff(depths), jnp.full_like(depths[:, :1], 1e10)], -1)
        gaps *= jnp.linalg.norm(directions, axis=-1, keepdims=True)
        alpha = 1 - jnp.exp(-jax.nn.relu(raw[..., 3]) * gaps)
        clear = jnp.concatenate([jnp.ones_like(alpha[:, :1]), 1 - alpha[:, :-1] + 1e-10], -1)
        weights = alpha * jnp.cumprod(clear, -1)
        rgb = (
            jnp.sum(weights[..., None] * jax.nn.sigmoid(raw[..., :3]), -2)
            + 1
            - weights.sum(-1, keepdims=True)
        )
        return jnp.mean((rgb - target) ** 2), (rgb, jnp.sum(weights * depths, -1))

    return jax.value_and_grad(loss, has_aux=True)(raw)


def volume_args(d, s):
    rays, samples = s((65536, 192), (5, 24))
    depths = 2 + 4 * (jnp.arange(samples) + d.uniform(0, 1, rays, samples)) / samples
    return d.normal(rays, samples, 4), depths, d.normal(rays, 3), d.uniform(0, 1, rays, 3)


PROGRAMS = [
    program("pinn_burgers_grad", pinn_burgers, pinn_args),
    program("nerf_render_grad", volume_render, volume_args),
]
