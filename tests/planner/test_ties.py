"""A value that is compared with its own maximum has the same bits wherever it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfuse

pytestmark = pytest.mark.jax_facing

_numbers = np.random.default_rng(0)
ARGS = [_numbers.normal(size=shape).astype(np.float32) for shape in [(1024, 8), (8, 256), (256,)]]


def max_pooled(x, w, b):
    return (jnp.dot(x, w, precision="highest") / 3 + b).max(0).sum()


def top_three(x, w, b):
    y = jnp.dot(x, w, precision="highest") * b / 3
    return jnp.where(y >= jnp.sort(y)[:, -3:-2], y, 0).sum()


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


def test_within_one_call():
    gradient = jax.grad(max_pooled)
    assert_close(jaxfuse.fuse(gradient)(*ARGS), jax.jit(gradient)(*ARGS))


def test_between_the_forward_and_the_backward_pass(launches):
    def run(loss):
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*ARGS)

    assert_close(run(jaxfuse.fuse(top_three)), run(top_three))
    assert launches


def test_the_maximum_follows_the_comparison_to_xla():
    report = jaxfuse.explain(jax.grad(max_pooled), *ARGS)
    reasons = {left.primitive: left.reason for left in report.left_to_xla}
    assert "same bits" in reasons["reduce_max"]


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def scaled_sums(a, b):
    return (a[:, :1] * 1.1 + b[:, 0]) / 3


@pytest.mark.parametrize("pairs", [distances, scaled_sums])
def test_nothing_lies_below_its_own_minimum(backend, pairs):
    def lowest_gaps(a, b):
        d = pairs(a, b)
        return jax.ops.segment_min(d - d.min(0), jnp.arange(len(d)) % 20, 20)

    a, b = ARGS[0][:200, :3], ARGS[0][200:350, :3]
    np.testing.assert_array_equal(jaxfuse.fuse(lowest_gaps)(a, b).min(0), 0)


def test_an_inlined_sum_is_no_epilogue_of_a_product(backend, launches):
    def nearest_counts(a, b):
        d = distances(a, b)
        return (d.min(1) == d.T).astype(a.dtype) @ jnp.ones((len(a), 4))

    assert jaxfuse.fuse(nearest_counts)(ARGS[0][:200, :3], ARGS[0][200:350, :3]).sum() == 800
    assert launches
