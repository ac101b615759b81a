import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxfuse
from jaxfuse.comparison import Comparison
from jaxfuse.planner.partition.balance import Scales
from jaxfuse.testing import _mismatch, _Tolerance, assert_parity

pytestmark = pytest.mark.jax_facing

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)


def chain(x):
    return jnp.tanh(x) * x + 1


def unsteady(outputs):
    """A function whose `shift` is different each time that it is traced."""
    shifts = iter(range(100))
    return lambda x: outputs(x, next(shifts))


def test_values_and_gradients_of_pytrees_pass(backend):
    def layer(params, x, square):
        y = jax.nn.silu(x * params["scale"])
        return {"y": y * y if square else y, "positive": y > 0}

    assert_parity(layer, {"scale": X[0].astype(jnp.bfloat16)}, X, True, grad=True)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: lax.cond(x[0, 0] < 0, lambda: lax.map(f, x), lambda: x),
    ],
)
def test_the_plain_side_holds_no_kernel_however_deep_fuse_is(wrap):
    comparison = Comparison(wrap(jaxfuse.fuse(chain)), (X,), {})
    assert comparison.kernels > 0
    assert "custom_call_target" not in comparison.plain.as_text()


def test_donated_arguments_survive():
    x = jnp.asarray(X)
    assert_parity(jaxfuse.fuse(chain, donate_argnums=0), x)
    np.testing.assert_array_equal(x, X)


def test_it_fails_if_nothing_was_fused(monkeypatch):
    with pytest.raises(AssertionError, match="Nothing was fused"):
        assert_parity(lambda x: lax.sort(x), X)
    monkeypatch.setenv("JAXFUSE_DISABLE", "1")
    with pytest.raises(AssertionError, match="Nothing was fused"):
        assert_parity(chain, X)


def test_a_mismatch_names_the_output_and_its_worst_element():
    def outputs(x, shift):
        return {"good": chain(x), "bad": [x * x + shift * (x == X[2, 3])]}

    message = r"1 of 2 arrays.*\n.*output\['bad'\]\[0\]: 1 of 24 .* at \[2, 3\].* error of 1\."
    with pytest.raises(AssertionError, match=message):
        assert_parity(unsteady(outputs), X)
    assert_parity(unsteady(outputs), X, atol=1.5)


def test_a_wrong_gradient_is_found_only_on_request():
    def outputs(x, shift):
        return chain(x) + shift * (x - lax.stop_gradient(x))

    assert_parity(unsteady(outputs), X)
    with pytest.raises(AssertionError, match=r"gradient of args\[0\]"):
        assert_parity(unsteady(outputs), X, grad=True)


@pytest.mark.parametrize(
    ("fused", "plain", "dtype", "differs"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1.00001], "float32", False),
        ([1, 1], [np.nan, 1], "float32", True),
        ([np.nan, 1], [1, 1], "float32", True),
        ([1e30, 1], [np.inf, 1], "float32", True),
        ([-1e9, -1e9, -1e9, 1, 2], [-1e9, -1e9, -1e9, 1, 2.1], "float32", True),
        ([1e-5, 1, 2], [0, 1, 2], "float32", False),
        ([1e-9], [1.01e-9], "float32", True),
        (1, 1.0078125, "bfloat16", False),
        (1 + 1j, 1 - 1j, "complex64", True),
        ([2**30], [2**30 + 1], "int32", True),
        ([], [], "float32", False),
    ],
)
def test_default_tolerances(fused, plain, dtype, differs):
    arrays = jnp.array(fused, dtype), jnp.array(plain, dtype)
    assert bool(_mismatch(*arrays, _Tolerance())) == differs


def test_a_gradient_that_cancels_is_not_held_to_its_own_noise(backend):
    def normalized(x, bias):
        return jnp.tanh(jax.nn.standardize(x + bias, axis=0))

    x = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
    assert_parity(normalized, x, x[0], grad=True)


def test_it_warns_of_an_op_whose_cuda_never_runs():
    double = jaxfuse.elementwise("not even C")(lambda x: x * 2)
    with emulator.kernels(), pytest.warns(UserWarning, match="op at test_assert_parity.*matrix"):
        assert_parity(lambda x: (double(x @ x.T) @ x, chain(x)), X)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="rtol must be"):
        assert_parity(chain, X, rtol=-1)
    with pytest.raises(ValueError, match="grad=True needs"):
        assert_parity(lambda n: n * n + 1, np.arange(3), grad=True)
    with pytest.raises(TypeError, match="Expected a function"):
        assert_parity(X)


def test_changes_to_arguments_are_compared_and_not_made():
    shifts = iter(range(100))

    @jaxfuse.fuse(donate_argnums=0)
    def step(state, ref):
        shift = next(shifts)
        state["mean"] = chain(state["mean"]) + shift
        ref[...] = chain(ref[...]) + shift

    state, ref = {"mean": X, "kept": X}, jax.new_ref(jnp.asarray(X))
    both = r"(?s)2 of 2 arrays.*args\[0\]\['mean'\] after the call.*args\[1\] after the call"
    with pytest.raises(AssertionError, match=both):
        assert_parity(step, state, ref)
    assert state["mean"] is X and (ref[...] == X).all()


def test_a_jitted_function_keeps_its_static_arguments():
    assert_parity(jax.jit(lambda x, n: chain(x[:n]), static_argnames="n"), X, 2)
    with pytest.raises(TypeError, match="needs arrays"):
        assert_parity(chain, jax.ShapeDtypeStruct(X.shape, X.dtype))


def test_kernels_that_would_not_pay_at_these_sizes_are_compared_all_the_same(launches, monkeypatch):
    monkeypatch.setattr(Scales, "program_us", lambda _: math.inf)
    x, w = np.random.default_rng(0).normal(size=(2, 160, 160)).astype(np.float32)
    layer = lambda x, w: jnp.tanh(x @ w / 16)
    assert not jaxfuse.explain(layer, x, w).kernels
    assert_parity(layer, x, w)
    assert launches
