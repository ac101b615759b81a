"""Runs many NUTS chains of NumPyro at once, on a banana-shaped density whose moments are known.

Usage: python examples/nuts_chains.py [plot.png]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxfuse

ON_GPU = jax.default_backend() == "gpu"
CHAINS, WARMUP, DRAWS, DEPTH = (4096, 200, 200, 10) if ON_GPU else (256, 5, 5, 3)


def banana():
    x = numpyro.sample("x", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(x**2, 0.5))


@jaxfuse.fuse
def sample(key):
    """Each chain adapts its own step size and builds its own trees, in a thread of its own."""
    mcmc = MCMC(
        NUTS(banana, max_tree_depth=DEPTH),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key)
    return mcmc.get_samples(group_by_chain=True)


def main(path="nuts_chains.png"):
    draws = jax.tree.map(np.asarray, sample(jax.random.key(0)))
    x, y = draws["x"], draws["y"]

    figure, (joint, means) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    joint.hexbin(x.ravel(), y.ravel(), gridsize=60, extent=(-3, 3, -2, 9), mincnt=1)
    joint.set(xlabel="x", ylabel="y", title=f"{x.size:,} draws")
    means.hist(y.mean(axis=1), bins=50)
    means.axvline(1, color="black", label="exact")
    means.set(xlabel="mean of y", ylabel="chains", title=f"{CHAINS:,} chains")
    means.legend()
    figure.savefig(path)
    print(f"The mean of y is {y.mean():.3f}, against an exact 1. The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
