"""Sweeps two rates of a predator-prey model through diffrax, with the gradient at every point.

Usage: python examples/diffrax_sweep.py [plot.png]
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import CenteredNorm

import jaxfuse

SIDE = 256 if jax.default_backend() == "gpu" else 16
YEARS = 10.0


def populations(t, y, rates):
    (prey, predators), (birth, death) = y, rates
    return jnp.array([(birth - predators) * prey, (prey - death) * predators])


def prey_at_the_end(rates):
    term, start = diffrax.ODETerm(populations), jnp.array([2.0, 1.0])
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
    solution = diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        0,
        YEARS,
        0.1,
        start,
        rates,
        stepsize_controller=controller,
        max_steps=256,
    )
    return solution.ys[-1, 0]


sweep = jaxfuse.fuse(jax.vmap(jax.value_and_grad(prey_at_the_end)))


def main(path="diffrax_sweep.png"):
    birth, death = np.meshgrid(*[np.linspace(0.5, 2, SIDE, dtype=np.float32)] * 2)
    prey, slopes = sweep(np.stack([birth.ravel(), death.ravel()], axis=1))
    panels = {
        f"prey after {YEARS:g} years": (prey, "viridis"),
        "its derivative by the birth rate": (slopes[:, 0], "RdBu_r"),
        "its derivative by the death rate": (slopes[:, 1], "RdBu_r"),
    }

    figure, all_axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for axes, (title, (values, colours)) in zip(all_axes, panels.items()):
        scale = CenteredNorm() if values.min() < 0 else None
        mesh = axes.pcolormesh(birth, death, values.reshape(SIDE, SIDE), cmap=colours, norm=scale)
        axes.set(xlabel="birth rate of prey", ylabel="death rate of predators", title=title)
        figure.colorbar(mesh)
    figure.savefig(path)
    print(f"{SIDE**2:,} solves end with {prey.min():.2f} to {prey.max():.2f} prey.")
    print(f"The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
