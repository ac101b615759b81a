"""optimistix and lineax, unchanged."""

import jax
import numpy as np
import optimistix as optx
import pytest

import jaxfuse
from libraries.cases_optimistix import CASES, TOLERANCES, root
from libraries.checks import Y0, P, assert_runs_in_kernels, table


@table(CASES, quick={"failures", "BFGS", "CG"})
def test_a_solver_or_an_option(backend, launches, function):
    assert_runs_in_kernels(launches, function, Y0, P)


def test_a_lane_of_nans_raises(backend, launches):
    p = np.where(np.arange(len(P))[:, None] == 7, np.float32("nan"), P)
    function = jax.vmap(root(optx.Newton(**TOLERANCES)))
    for run in (jax.jit(function), jaxfuse.fuse(function)):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="non-finite"):
            jax.block_until_ready(run(Y0, p))
    assert any(plan.loops for kernel in launches for plan in kernel.plans)
