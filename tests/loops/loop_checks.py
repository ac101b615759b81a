"""What the tests of loops assert: JAX's values, and where the loop ran."""

import jax
import numpy as np
from jax import lax

import jaxfuse

LANES = 200  # more than one thread may hold, so a loop only fuses if its lanes are found
STEPS = 19  # more than are unrolled wholly, and a prime, so that any unrolling leaves a rest

_expected = {}  # both back ends are compared with one run of JAX


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, np.int32)


def repeated(step, steps=STEPS):
    """A loop of `x = step(x, *rest)`."""
    return lambda x, *rest: lax.fori_loop(0, steps, lambda _, x: step(x, *rest), x)


def loops_left(report):
    return [entry.reason for entry in report.left_to_xla if "the loop stays" in entry.reason]


def assert_same(fused, plain, *args, options=None):
    """The reference runs on the CPU, where small matrix products keep all their digits."""
    if (key := (plain, *map(id, args))) not in _expected:
        with jax.default_device(jax.devices("cpu")[0]):
            reference = jax.jit(plain, compiler_options=options)
            _expected[key] = reference(*args), args  # alive, the arguments keep their ids
    with jax.default_matmul_precision("highest"):  # on a GPU, XLA's products would use TF32
        expected, actual = _expected[key][0], jax.jit(fused)(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if jax.numpy.issubdtype(want.dtype, np.inexact):
            got, want = np.asarray(got, np.complex128), np.asarray(want, np.complex128)
            scale = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * scale)
        else:
            np.testing.assert_array_equal(got, want)


def assert_fuses(launches, function, *args, loops=1, others=0, fused=None):
    """Each loop is a kernel, beside at most `others`. `fused` is `function` with `fuse` inside."""
    assert_same(fused or jaxfuse.fuse(function), function, *args)
    names = [kernel.name for kernel in launches]
    found = sum(any(plan.loops for plan in kernel.plans) for kernel in launches)
    assert found == loops, (names, loops_left(jaxfuse.explain(function, *args)))
    assert len(names) <= loops + others, names


def assert_all_loops_fuse(launches, function, *args):
    """For a library's function, whose number of loops is its own affair."""
    quick = {"xla_backend_optimization_level": 0}  # halves the time to compile its many loops
    assert_same(jaxfuse.fuse(function), function, *args, options=quick)
    assert launches
    assert not loops_left(jaxfuse.explain(function, *args))


def reasons(function, *args):
    """Why anything is left to XLA, as one text."""
    return "\n".join(entry.reason for entry in jaxfuse.explain(function, *args).left_to_xla)


def loop_plans(launches):
    return [plan for kernel in launches for plan in kernel.plans if plan.loops]


def assert_teams_ran(launches, function, *args):
    assert_all_loops_fuse(launches, function, *args)
    assert all(plan.team for plan in loop_plans(launches))
