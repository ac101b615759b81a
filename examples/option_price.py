"""Prices Asian call options by Monte Carlo. Each path draws its own numbers and is never stored.

Usage: python examples/option_price.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax
from scipy.special import ndtr

import jaxfuse

PATHS = 1 << 22 if jax.default_backend() == "gpu" else 4096
SPOT, RATE, VOLATILITY, DAYS = 100.0, 0.03, 0.4, 252  # the options run for one year
DRIFT = RATE - VOLATILITY**2 / 2


@jaxfuse.fuse
def average_prices(key):
    """The arithmetic and the geometric mean of each path's daily prices."""

    def day(state, key):
        log_price, total, log_total = state
        log_price += DRIFT / DAYS + VOLATILITY / DAYS**0.5 * jax.random.normal(key, (PATHS,))
        return (log_price, total + jnp.exp(log_price), log_total + log_price), None

    zeros = jnp.zeros(PATHS)
    (_, total, log_total), _ = lax.scan(day, (zeros, zeros, zeros), jax.random.split(key, DAYS))
    return SPOT * total / DAYS, SPOT * jnp.exp(log_total / DAYS)


def estimate(averages, strikes):
    """The price at each strike, and its standard error."""
    payoffs = np.exp(-RATE) * np.maximum(np.asarray(averages) - strikes[:, None], 0)
    return payoffs.mean(axis=1), payoffs.std(axis=1) / PATHS**0.5


def exact_geometric(strikes):
    """The geometric mean is log-normal, which gives a formula to check the paths against."""
    mean = np.log(SPOT) + DRIFT * (DAYS + 1) / (2 * DAYS)
    deviation = VOLATILITY * np.sqrt((DAYS + 1) * (2 * DAYS + 1) / 6) / DAYS
    d = (mean - np.log(strikes)) / deviation
    forward = np.exp(mean + deviation**2 / 2)
    return np.exp(-RATE) * (forward * ndtr(d + deviation) - strikes * ndtr(d))


def main(path="option_price.png"):
    strikes = np.linspace(80, 130, 11)
    arithmetic, geometric = average_prices(jax.random.key(0))

    figure, axes = plt.subplots(figsize=(6.5, 4.5))
    axes.plot(strikes, exact_geometric(strikes), color="gray", label="geometric mean, exact")
    for name, averages in (("geometric", geometric), ("arithmetic", arithmetic)):
        prices, errors = estimate(averages, strikes)
        axes.errorbar(strikes, prices, 2 * errors, fmt=".", label=f"{name} mean, simulated")
        print(f"{name} mean, strike {strikes[4]:g}: {prices[4]:.3f} +- {errors[4]:.3f}")
    title = f"Asian calls from {PATHS:,} paths, with two standard errors"
    axes.set(xlabel="strike", ylabel="price", title=title)
    axes.legend()
    figure.savefig(path)
    print(f"The exact geometric price is {exact_geometric(strikes)[4]:.3f}. The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
