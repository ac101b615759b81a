"""NumPyro and blackjax, unchanged, draw the samples that they do under jax.jit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax

import jaxfuse
from libraries.cases_mcmc import CASES
from libraries.checks import Y0, P, assert_runs_in_kernels, table
from loops.loop_checks import assert_same, loops_left


@table(CASES, quick={"blackjax_nuts"})
def test_a_sampler(backend, launches, function):
    assert_runs_in_kernels(launches, function, Y0, P)


def nuts_chain(key, trials, successes, draws=3):
    """NUTS on four binomial groups with a shared prior."""

    def model():
        centre = numpyro.sample("centre", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.InverseGamma(2.0, 1.0))
        with numpyro.plate("group", 4):
            logit = numpyro.sample("logit", dist.Normal(centre, jnp.sqrt(spread)))
            numpyro.sample("hits", dist.Binomial(trials, logits=logit), obs=successes)

    sampler = numpyro.infer.NUTS(model, step_size=0.2)
    state = sampler.init(key, draws // 11, None, (), {})

    def draw(state, _):
        state = sampler.sample(state, (), {})
        return state, state.z["centre"]

    return lax.scan(draw, state, length=draws)[1]


ONE_CHAIN = jax.random.PRNGKey(0), np.int32([20, 25, 30, 45]), np.int32([2, 3, 7, 12])


@pytest.mark.slow
def test_one_chain(backend, launches):
    assert_same(jaxfuse.fuse(nuts_chain), nuts_chain, *ONE_CHAIN)
    assert not loops_left(jaxfuse.explain(nuts_chain, *ONE_CHAIN))
    assert any(plan.loops for kernel in launches for plan in kernel.plans)
