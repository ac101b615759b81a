"""How fast the Lorenz system forgets where it began: an ensemble of RK4 runs in one kernel.

Usage: python examples/lorenz_ensemble.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax

import jaxfuse

MEMBERS = 1 << 18 if jax.default_backend() == "gpu" else 1024
DT, STEPS_A_SNAPSHOT, SNAPSHOTS = 0.02, 25, 32


def rate(state):
    x, y, z = state
    return jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def rk4(_, state):
    k1 = rate(state)
    k2 = rate(state + DT / 2 * k1)
    k3 = rate(state + DT / 2 * k2)
    k4 = rate(state + DT * k3)
    return state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


@jaxfuse.fuse
@jax.vmap
def trajectories(start):
    def advance(state, _):
        state = lax.fori_loop(0, STEPS_A_SNAPSHOT, rk4, state)
        return state, state

    return lax.scan(advance, start, length=SNAPSHOTS)[1]


def main(path="lorenz_ensemble.png"):
    starts = np.random.default_rng(0).normal([-5, -7, 20], 0.01, (MEMBERS, 3)).astype(np.float32)
    states = np.asarray(trajectories(starts))
    times = DT * STEPS_A_SNAPSHOT * np.arange(1, SNAPSHOTS + 1)
    spread = np.linalg.norm(states.std(axis=0), axis=-1)

    figure, (cloud, growth) = plt.subplots(1, 2, figsize=(10, 4))
    for snapshot, color in ((SNAPSHOTS - 1, "silver"), (SNAPSHOTS // 3, "C0"), (3, "C3")):
        x, _, z = states[:20_000, snapshot].T
        cloud.plot(x, z, ".", color=color, markersize=2, label=f"t = {times[snapshot]:g}")
    cloud.set(xlabel="x", ylabel="z", title=f"{MEMBERS:,} members, 0.01 apart at t = 0")
    cloud.legend(markerscale=5)
    growth.semilogy(times, spread)
    growth.set(xlabel="t", ylabel="standard deviation", title="Spread of the ensemble")
    figure.savefig(path)
    print(f"The spread grew from {spread[0]:.3f} to {spread[-1]:.1f}. The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
