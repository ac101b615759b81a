"""A Gray-Scott pattern grows from a few drops: one field, with all its steps in one kernel.

There is no batch here. The blocks of the kernel share the field, and wait for each other.

Usage: python examples/reaction_diffusion.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax

import jaxfuse

SIDE, STEPS_A_FRAME = (512, 2500) if jax.default_backend() == "gpu" else (24, 30)
FRAMES, FEED, KILL = 4, 0.037, 0.06


def laplacian(u):
    return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u


def step(_, state):
    u, v = state
    reaction = u * v * v
    return (
        u + 0.2 * laplacian(u) - reaction + FEED * (1 - u),
        v + 0.1 * laplacian(v) + reaction - (FEED + KILL) * v,
    )


@jaxfuse.fuse
def frames(u, v):
    def advance(state, _):
        state = lax.fori_loop(0, STEPS_A_FRAME, step, state)
        return state, state[1]

    return lax.scan(advance, (u, v), length=FRAMES)[1]


def main(path="reaction_diffusion.png"):
    drops = np.zeros((SIDE, SIDE), np.float32)
    for row, column in np.random.default_rng(0).integers(0, SIDE - 6, (SIDE // 12, 2)):
        drops[row : row + 6, column : column + 6] = 1
    pictures = np.asarray(frames(1 - drops / 2, drops / 4))

    figure, panels = plt.subplots(1, FRAMES, figsize=(3 * FRAMES, 3.3), layout="constrained")
    for number, (panel, picture) in enumerate(zip(panels, pictures), 1):
        panel.imshow(picture, cmap="magma", vmin=0, vmax=0.4)
        panel.set(title=f"step {number * STEPS_A_FRAME:,}", xticks=[], yticks=[])
    figure.savefig(path)
    covered = np.mean(pictures[-1] > 0.15)
    print(f"The pattern covers {covered:.0%} of the field. The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
