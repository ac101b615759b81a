"""diffrax, unchanged: each solve is a kernel, and fails as it does under jax.jit."""

import jax
import numpy as np
import pytest

import jaxfuse
from common import slow
from libraries.cases_diffrax import CASES, ode, solve
from libraries.checks import Y0, P, assert_runs_in_kernels, reference, table


@table(CASES, quick={"save_ts"})
def test_a_solver_or_an_option(backend, launches, function):
    assert_runs_in_kernels(launches, function, Y0, P)


@jax.vmap
def outcome(y0, p):
    sol = solve(y0, p, max_steps=40, throw=False)
    return sol.result._value, sol.ys


@pytest.mark.parametrize("backend", ["kernels", slow("numpy")], indirect=True)
def test_a_lane_of_nans_fails_alone(backend, launches):
    y0 = np.where(np.arange(len(Y0))[:, None] == 7, np.float32("nan"), Y0)
    assert_runs_in_kernels(launches, outcome, y0, P)
    assert np.flatnonzero(jaxfuse.fuse(outcome)(y0, P)[0]).tolist() == [7]


def test_a_failed_solve_raises(backend, launches):
    p = np.where(np.arange(len(P))[:, None] == 7, np.float32(300), P)
    fused = jaxfuse.fuse(jax.vmap(ode(max_steps=40)))
    assert np.isfinite(fused(Y0, P)).all()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="maximum number of solver"):
        jax.block_until_ready(fused(Y0, p))
    assert any(plan.loops for kernel in launches for plan in kernel.plans)


@pytest.mark.slow
def test_a_gradient_differs_by_rounding_alone(backend, launches):
    with jax.enable_x64():
        wide = (np.float64(x) for x in (Y0, P))
        assert_runs_in_kernels(launches, jax.vmap(CASES["gradient"]), *wide, error=1e-8)


def through_shared_parameters(y0, p):
    loss = lambda shared: jax.vmap(ode(), (0, None))(y0, shared).var(0).sum()
    return jax.grad(loss)(p[0])[None].repeat(len(y0), 0)


@pytest.mark.slow
def test_the_gradient_of_parameters_that_all_lanes_share(backend, launches):
    assert_runs_in_kernels(launches, through_shared_parameters, Y0, P)


@pytest.mark.slow
def test_transformations_outside_the_fused_function(backend, launches):
    gradient = lambda one: jax.vmap(jax.grad(lambda *lane: one(*lane).sum(), 1))
    got = jax.jit(gradient(jaxfuse.fuse(ode())))(Y0, P)
    np.testing.assert_allclose(got, reference(gradient(ode()), Y0, P), rtol=1e-3, atol=1e-3)
    lanes = [plan.lanes[0].extent for kernel in launches for plan in kernel.plans if plan.loops]
    assert lanes == [len(Y0)] * 3  # to count the steps, forward, and in reverse
