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
