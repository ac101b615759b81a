"""Markov chain Monte Carlo. Each returns means over its chains."""

import jax
import jax.numpy as jnp
from jax import lax, random, vmap

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import exact, keys, program

EFFECTS, ERRORS = (28.0, 8, -3, 7, -1, 1, 18, 12), (15.0, 10, 16, 11, 9, 11, 10, 18)


def numpyro_chains(kernel, key, steps):
    """Draws from eight schools, a chain for each key. A fixed step size keeps runs comparable."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC

    def schools():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", 8):
            z = numpyro.sample("z", dist.Normal(0, 1))
            numpyro.sample(
                "y", dist.Normal(mu + tau * z, jnp.array(ERRORS)), obs=jnp.array(EFFECTS)
            )

    mcmc = MCMC(
        kernel(schools),
        num_warmup=0,
        num_samples=steps,
        num_chains=len(key),
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key)
    return mcmc.get_samples(group_by_chain=True)["mu"].mean(0)


def numpyro_nuts(key, steps):
    from numpyro.infer import NUTS

    return numpyro_chains(
        lambda m: NUTS(m, step_size=0.3, adapt_step_size=False, max_tree_depth=6), key, len(steps)
    )


def blackjax_chains(sampler, key, q):
    def chain(key, q):
        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(q), key)[1]

    return vmap(chain)(key, q).mean(0)


def chain_args(steps, dim):
    return lambda d, s: (
        random.split(d.key(), (s(1024, 3), s(steps, 3))),
        0.3 * d.normal(s(1024, 3), dim),
    )


@exact
def blackjax_logistic(key, q, x, y):
    import blackjax

    density = lambda w: jnp.sum(y * (x @ w) - jax.nn.softplus(x @ w)) - jnp.sum(w**2) / 2
    return blackjax_chains(blackjax.hmc(density, 0.02, jnp.ones(8), 10), key, q)


PROGRAMS = [
    program(
        "numpyro_nuts",
        numpyro_nuts,
        lambda d, s: (keys(d, s(1024, 3)), jnp.zeros(s(10, 3))),
        needs=("numpyro.infer",),
    ),
    program(
        "blackjax_logistic",
        blackjax_logistic,
        lambda d, s: (
            *chain_args(100, 8)(d, s),
            d.normal(s(500, 200), 8),
            d.ints(2, s(500, 200), dtype=f32),
        ),
        needs=("blackjax",),
    ),
]
