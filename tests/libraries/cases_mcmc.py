"""Samplers of NumPyro and blackjax, as a table. Each case maps (y0, p) to a few draws."""

import blackjax
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro import infer

from libraries.checks import key_of

DRAWS = 3


def regression(p):
    slope = numpyro.sample("slope", dist.Normal(0, 2).expand([2]))
    noise = numpyro.sample("noise", dist.Gamma(2.0, 2.0))
    mean = slope[0] + slope[1] * jnp.arange(4.0)
    numpyro.sample("y", dist.StudentT(5.0, mean, noise), obs=p)


def by_numpyro(kernel, warmup=0, **options):
    def case(_, p):
        sampler = kernel(regression, **options)
        mcmc = infer.MCMC(sampler, num_warmup=warmup, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key_of(p), p)
        return mcmc.get_samples()

    return case


def density_of(p):
    return lambda x: -jnp.sum((x - p[:2]) ** 2 / p[2:]) - 0.1 * x[0] * x[1]


def by_blackjax(algorithm, *parameters, **options):
    def case(y0, p):
        sampler = algorithm(density_of(p), *parameters, **options)

        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(y0), jax.random.split(key_of(p), DRAWS))[1]

    return case


def window_adaptation(y0, p):
    warmup = blackjax.window_adaptation(blackjax.nuts, density_of(p))
    (state, parameters), _ = warmup.run(key_of(p), y0, 3)
    return state.position, parameters["step_size"]


CASES = {
    "numpyro_hmc": by_numpyro(infer.HMC, step_size=0.1, trajectory_length=0.5),
    "numpyro_nuts": by_numpyro(infer.NUTS, step_size=0.2),
    "numpyro_nuts_warmup": by_numpyro(infer.NUTS, 2, step_size=0.2, max_tree_depth=3),
    "numpyro_nuts_dense": by_numpyro(
        infer.NUTS, 2, step_size=0.2, max_tree_depth=3, dense_mass=True
    ),
    "blackjax_hmc": by_blackjax(blackjax.hmc, 0.2, jnp.ones(2), 5),
    "blackjax_nuts": by_blackjax(blackjax.nuts, 0.2, jnp.ones(2)),
    "blackjax_nuts_dense": by_blackjax(blackjax.nuts, 0.2, jnp.eye(2) + 0.1),
    "blackjax_mala": by_blackjax(blackjax.mala, 0.2),
    "blackjax_window_adaptation": window_adaptation,
}
