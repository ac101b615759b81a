"""What the tests of libraries assert: JAX's values, from kernels with a thread for each lane."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxfuse
from common import slow
from jaxfuse.ir.values import extent_of
from loops.loop_checks import uniform

LANES = 40
Y0, P = uniform(0.8, 1.5, LANES, 2), uniform(0.8, 1.4, LANES, 4)
FACTORIZATIONS = {"lu", "cholesky", "triangular_solve", "geqrf", "ormqr", "qr", "svd", "eigh"}
# As users get it. Unoptimized, XLA's gradient of an adaptive solve is 1e-3 from its own usual one.
OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}

_expected = {}  # both back ends are compared with one run of JAX


def key_of(p):
    """A lane's own key, from its parameters."""
    return jax.random.key(lax.bitcast_convert_type(lax.stop_gradient(p[0]), np.int32))


def table(cases, quick):
    """Only the `quick` ones are part of every run."""
    row = lambda name: pytest.param if name in quick else slow
    rows = [row(name)(jax.vmap(case), id=name) for name, case in cases.items()]
    return pytest.mark.parametrize("function", rows)


def reference(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function, compiler_options=OPTIMIZED)(*args)


def assert_runs_in_kernels(launches, function, *args, error=1e-3):
    """Floats differ by at most `error` in each lane, relative to all of the lane's array."""
    with jax.default_matmul_precision("highest"):
        if function not in _expected:
            _expected[function] = reference(function, *args)
        fused = jax.jit(jaxfuse.fuse(function))
        results = fused(*args)
        left = jaxfuse.explain(function, *args).left_to_xla
    assert not [x.reason for x in left if x.primitive in {"while", "scan", *FACTORIZATIONS}]
    plans = [plan for kernel in launches for plan in kernel.plans]
    assert any(extent_of(plan.lanes) >= len(args[0]) for plan in plans)
    for got, want in zip(*map(jax.tree.leaves, (results, _expected[function])), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = (np.asarray(x).reshape(len(x), -1) for x in (got, want))
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
            continue
        is_finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
        got, want = np.where(is_finite, got, 0), np.where(is_finite, want, 0)
        assert np.all(np.linalg.norm(got - want, axis=1) <= error * np.linalg.norm(want, axis=1))
