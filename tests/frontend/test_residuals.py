"""What a forward pass saves, and what the backward pass computes again."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.jet import jet
from jax.extend.core import Var, jaxprs_in_params

import jaxfuse
from benchmarks.workloads.chains import mish_residual, swiglu
from benchmarks.workloads.rows import rms_norm
from common import array
from jaxfuse.frontend.gradients.min_cut import cheapest_cut

pytestmark = pytest.mark.jax_facing

bf16, f32 = jnp.bfloat16, jnp.float32


ROWS, WEIGHT, MATRIX = array(8, 64, dtype=bf16), array(64), array(64, 64, dtype=bf16)


def saved(fun, *args):
    """The types of the residuals that are neither inputs nor outputs."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fun, *args))(*args).jaxpr
    free = {*jaxpr.invars, *jaxpr.constvars, jaxpr.outvars[0]}
    new = {var for var in jaxpr.outvars if isinstance(var, Var)} - free
    return sorted(var.aval.str_short(short_dtypes=True) for var in new)


def primitives(jaxpr):
    count = Counter(eqn.primitive.name for eqn in jaxpr.eqns)
    inner = (primitives(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
    return sum(inner, count)


def gradient_jaxpr(fun, *args):
    loss = lambda args: fun(*args).sum()
    return jax.make_jaxpr(jax.value_and_grad(loss))(args)


def layer_norm(x, residual, weight):
    return (jax.nn.standardize((x + residual).astype(f32)) * weight).astype(x.dtype)


def cross_entropy(logits, labels):
    return -jnp.sum(jax.nn.one_hot(labels, 64) * jax.nn.log_softmax(logits.astype(f32)), -1)


@pytest.mark.parametrize(("fun", "args"), [(swiglu, [ROWS]), (mish_residual, [ROWS, ROWS])])
def test_a_chain_saves_only_its_inputs(fun, args):
    assert saved(fun, *args) and not saved(jaxfuse.fuse(fun), *args)


@pytest.mark.parametrize(
    ("fun", "args"),
    [
        (rms_norm, [ROWS, WEIGHT]),
        (layer_norm, [ROWS, ROWS, WEIGHT]),
        (cross_entropy, [ROWS, array(8, dtype=jnp.int32)]),
        (lambda x: jax.nn.softmax(x.astype(f32)).astype(bf16), [ROWS]),
    ],
)
def test_rows_save_only_their_statistics(fun, args):
    assert set(saved(jaxfuse.fuse(fun), *args)) <= {"f32[8]", "f32[8,1]"}


def test_an_output_is_preferred_to_an_input():
    jaxpr = jax.make_jaxpr(lambda x: jax.vjp(jaxfuse.fuse(jnp.exp), x))(ROWS).jaxpr
    assert len(set(jaxpr.outvars)) == 1


def test_dropout_saves_its_mask():
    def dropout(key, x):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    assert saved(jaxfuse.fuse(dropout), jax.random.key(0), ROWS) == ["bool[8,64]"]


def test_matmuls_and_their_operands_are_not_recomputed():
    def blocks(x, w):
        for _ in range(3):
            x += jax.nn.gelu(rms_norm(x, 1.0) @ w) @ w
        return x

    fused = jaxfuse.fuse(blocks)
    # For each block: its input (free for the first), the norm, and gelu's operand and result.
    large = [aval for aval in saved(fused, ROWS, MATRIX) if "64" in aval]
    assert large == ["bf16[8,64]"] * (3 * 4 - 1)
    counts = [primitives(gradient_jaxpr(f, ROWS, MATRIX))["dot_general"] for f in (fused, blocks)]
    assert counts[0] == counts[1]


def test_nothing_is_recomputed_after_a_convolution():
    def layer(x, kernel):
        return jnp.sin(lax.conv(x, kernel, (1, 1), "SAME") * 2)

    jaxpr = gradient_jaxpr(jaxfuse.fuse(layer), array(1, 2, 4, 4), array(2, 2, 3, 3))
    _, backward = (eqn.params["call_jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "fuse")
    assert "cos" not in primitives(backward)


def spiking(current, leak):
    def step(v, i):
        v = jax.nn.sigmoid(leak) * v + i
        fired = jnp.tanh(v * v) * jnp.cos(v)
        return v - fired, fired

    return lax.scan(step, jnp.zeros_like(current[0]), current)[1]


def test_a_scan_saves_only_its_carries():
    args = array(5, 8, 64), WEIGHT
    assert saved(spiking, *args).count("f32[5,8,64]") > 3
    assert saved(jaxfuse.fuse(jax.jit(spiking)), *args) == ["f32[5,8,64]"]
    assert primitives(gradient_jaxpr(jaxfuse.fuse(spiking), *args))["scan"] == 2


@pytest.mark.parametrize("prepare", [jnp.transpose, jnp.tril, lambda w: w / jnp.linalg.norm(w)])
def test_a_scan_keeps_no_copy_of_its_weights_for_each_step(prepare):
    def rnn(xs, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ prepare(w) + x), None), xs[0], xs)[0]

    residuals = saved(jaxfuse.fuse(rnn), array(5, 8, 64), array(64, 64))
    assert "f32[5,8,64]" in residuals and not any("[5,64,64]" in r for r in residuals)


def test_a_scan_saves_less_than_its_carries_where_it_can():
    def clipped_sum(xs):
        return lax.scan(lambda c, x: (jnp.where(c + x > 0, c + x, 0), None), xs[0], xs)[0]

    assert saved(jaxfuse.fuse(clipped_sum), array(5, 64)) == ["bool[5,64]"]


def test_nested_scans_and_scans_without_tangents(launches):
    def fun(x):
        ramp = lax.scan(lambda c, _: (c + 1, c), 0.0, length=3)[1]
        inner = lambda c, row: lax.scan(lambda c, x: (jnp.sin(c * x + 1), c), c, row * ramp)
        return lax.scan(inner, x[0, 0], x)[1].sum()

    x = np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3)
    got, expected = (jax.jit(jax.grad(f))(x) for f in (jaxfuse.fuse(fun), fun))
    np.testing.assert_allclose(got, expected, rtol=1e-5)
    assert launches


def test_a_checkpoint_policy_is_honoured():
    def layer(x):
        return jnp.sin(checkpoint_name(jnp.exp(x).astype(f32), "keep"))

    keeping = jax.checkpoint_policies.save_only_these_names("keep")
    for policy, expected in [(keeping, ["f32[8,64]"]), (None, [])]:
        assert saved(jaxfuse.fuse(jax.checkpoint(layer, policy=policy)), ROWS) == expected
        assert saved(jax.checkpoint(jaxfuse.fuse(layer), policy=policy), ROWS) == expected


def test_a_recomputed_product_rounds_as_the_original_did(backend):
    def loss(x, scale):
        return jax.nn.log_softmax(x * scale)[:, 0].sum()

    x, scale = np.float32([[1.1, 7.7, 3.3], [9.3, 2.9, 0.1]]), np.float32(1.2345e10)
    jaxpr = jax.make_jaxpr(jax.grad(jaxfuse.fuse(loss)))(x, scale)
    assert [str(eqn.params["call_jaxpr"]).count("jaxfuse_rounded") for eqn in jaxpr.eqns] == [1, 1]
    gradient = jax.grad(jaxfuse.fuse(loss))(x, scale)
    np.testing.assert_array_equal(gradient, [[scale, -scale, 0], [0, 0, 0]])


def test_cheapest_cut():
    inputs = {"a": None, "b": None, "sum": ["a", "b"], "sin": ["sum"], "cos": ["sum"], "iota": []}
    sinks, huge = ["sin", "cos", "iota"], dict.fromkeys(inputs, 2**40)
    assert cheapest_cut(inputs, sinks, huge, {}) == {"sum"}
    assert cheapest_cut(inputs, sinks, huge | {"a": 2**38, "b": 2**38}, {}) == {"a", "b"}
    assert cheapest_cut(inputs, sinks, huge, {"sin": 2**41}) == {"sin", "cos"}


def test_a_scan_without_tangents_may_lose_a_result(launches):
    def loss(x):
        def step(count, _):
            return count + 1, (count * 2, count * 3)

        _, (_, kept) = lax.scan(step, jnp.floor(x), length=3)
        return (kept * x).sum()

    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(jax.grad(jaxfuse.fuse(loss))(x), jax.grad(loss)(x))
    assert launches


def divergence(a, b):
    return jnp.sum(jax.nn.softmax(b) * (jax.nn.log_softmax(b) - jax.nn.log_softmax(a)))


def test_a_gradient_taken_outside_is_one_kernel_too(backend):
    a, b = np.random.default_rng(0).normal(size=(2, 8, 64)).astype(f32)
    gradient = jax.jit(jax.grad(jaxfuse.fuse(divergence)))
    assert len(jaxfuse.explain(gradient, a, b).kernels) == 1
    assert gradient.lower(a, b).compile().as_text().count("custom_call_target") == 1
    np.testing.assert_allclose(gradient(a, b), jax.grad(divergence)(a, b), atol=1e-6)


def test_two_backward_passes_share_one_forward_pass(backend, launches):
    def both(fun, x):
        pull_back = jax.vjp(fun, x)[1]
        return pull_back(x), pull_back(x * x)

    x = np.random.default_rng(0).normal(size=(8, 64)).astype(f32)
    got, want = jax.jit(both, static_argnums=0)(jaxfuse.fuse(squashed), x), both(squashed, x)
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert launches


@pytest.mark.parametrize(
    "transform",
    [lambda f, x: jax.linear_transpose(f, x)(x), lambda f, x: jet(f, [x], [[x]])],
    ids=["transposed", "jet"],
)
def test_markers_stop_no_transformation_of_a_gradient(transform, launches):
    def energy(x):
        sums, tripled = x.sum(1), 3 * x
        return jnp.sum(sums * sums) + jnp.sum(tripled * tripled)

    x = np.random.default_rng(0).integers(-4, 5, (8, 64)).astype(f32)
    got, want = (transform(jax.grad(wrap(energy)), x) for wrap in (jaxfuse.fuse, jax.jit))
    np.testing.assert_array_equal(jax.tree.leaves(got), jax.tree.leaves(want))
    assert launches


def squashed(x):
    return jnp.tanh(jax.nn.standardize(x))
