"""`in_shardings` and `out_shardings` mean what they mean to `jax.jit`; `enable` keeps them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jaxfuse
from common import import_nnx
from sharding.meshes import collectives, make_mesh, normal, place

pytestmark = pytest.mark.jax_facing

X = normal(8, 8)
AUTO = make_mesh("Auto")
ROWS, COLUMNS, WHOLE = (NamedSharding(AUTO, jax.P(*axes)) for axes in (["x"], [None, "x"], []))


def step(params, scale, x):
    return {"y": jnp.tanh(x * params["w"]) * scale, "w": params["w"] * 2 + 1}


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, b.ndim)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_shardings_with_static_and_donated_arguments(mesh, kernels):
    options = {
        "in_shardings": (jax.P("x"), jax.P("x")),
        "out_shardings": {"y": jax.P(), "w": None},
        "static_argnums": 1,
        "donate_argnums": 0,
    }
    fused, plain = jaxfuse.fuse(step, **options), jax.jit(step, **options)
    new = lambda: ({"w": place(mesh, X, "x")}, 3, place(mesh, X, "x"))
    want = plain(*new())
    for _ in range(2):  # the second call stays in C++
        args = new()
        assert_same(fused(*args), want)
        assert args[0]["w"].is_deleted()
    assert kernels.received
    assert_same(fused.lower(*new()).compile()(*new()[::2]), want)


@pytest.mark.parametrize("around", [jax.jit, lambda f: jax.grad(lambda x: f(x).sum())])
def test_shardings_under_a_transformation(around, kernels):
    f, options = lambda x: jnp.tanh(x) * x, {"in_shardings": ROWS, "out_shardings": COLUMNS}
    assert_same(around(jaxfuse.fuse(f, **options))(X), around(jax.jit(f, **options))(X))
    assert kernels.received


def test_static_leaves_have_entries_that_are_ignored():
    def f(layer, negate, x):
        return "done", -layer["act"](x) if negate else x, layer["w"]

    shardings = {"in_shardings": [ROWS, None, COLUMNS], "out_shardings": (WHOLE, ROWS, None)}
    fused = jaxfuse.fuse(f, fallback="xla", **shardings)
    args = {"act": jnp.tanh, "w": X}, True, X
    compiled = fused.lower(*args).compile()
    assert compiled.input_shardings[0] == (ROWS, COLUMNS)
    for word, y, w in (fused(*args), compiled(*args)):
        assert word == "done"
        assert_same((y, w), jax.device_put((-np.tanh(X), X), ROWS))


def test_an_nnx_object_takes_one_sharding():
    nnx = import_nnx()

    def add(x, total):
        total[...] += 1
        return x * 2

    total = nnx.Variable(X)
    y = jaxfuse.fuse(add, in_shardings=(COLUMNS, ROWS), out_shardings=WHOLE)(X, total)
    assert_same((y, total[...]), jax.device_put((X * 2, X + 1), (WHOLE, ROWS)))


def test_a_linen_method():
    class Layer(nn.Module):
        @jaxfuse.fuse(in_shardings=(None, ROWS), out_shardings=COLUMNS)
        @nn.compact
        def __call__(self, x):
            return x * self.param("w", nn.initializers.ones, ())

    y, _ = Layer().init_with_output(jax.random.key(0), X)
    assert_same(y, jax.device_put(X, COLUMNS))


def test_errors_name_the_option():
    with pytest.raises(ValueError, match="in_shardings must be a prefix"):
        jaxfuse.fuse(step, in_shardings=(ROWS, ROWS))({"w": X}, 3, X)
    with pytest.raises(ValueError, match="pass the arguments by position"):
        jaxfuse.fuse(step, in_shardings=ROWS)({"w": X}, 3, x=X)
    with pytest.raises(ValueError, match="out_shardings must be a prefix"):
        jaxfuse.fuse(lambda x: (x, "word"), out_shardings=(ROWS,))(X)
    with pytest.raises(TypeError, match="in_shardings"):
        jaxfuse.fuse(step, in_shardings="x")


def test_enable_keeps_shardings_and_collectives(mesh, kernels):
    f = jax.jit(step, out_shardings={"y": jax.P(), "w": None})
    args = {"w": place(mesh, X, "x")}, 3.0, place(mesh, X, "x")
    plain = f.lower(*args).compile()
    with jaxfuse.enable():
        assert collectives(f.lower(*args).compile()) == collectives(plain)
        assert_same(f(*args), plain(*args))
    assert kernels.received


def test_enable_covers_pmap(kernels):
    f = lambda x: jnp.tanh(x) * jax.lax.psum(x, "i")
    mapped = jax.pmap(f, "i", devices=jax.devices("cpu"))
    want = mapped(X[:4])
    with jaxfuse.enable():
        assert_same(mapped(X[:4]), want)
    assert kernels.received
