"""What only a real GPU shows: copies in the compiled program, repeatability, and large rows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.frontend.lowering import regardless_of_profit

pytestmark = pytest.mark.gpu
SHAPE = (512, 1024)
ARRAY = jax.ShapeDtypeStruct(SHAPE, np.float32)


def update(x, y):
    return x * 0.5 + jnp.tanh(y)


def in_a_loop(step):
    return lambda x, y: lax.fori_loop(0, 5, lambda _, x: step(x, lax.optimization_barrier(y)), x)


# name: (the jitted program, whether its kernel should work in place)
PROGRAMS = {
    "not donated": (lambda: jax.jit(jaxfuse.fuse(update)), False),
    "donated by jit": (lambda: jax.jit(jaxfuse.fuse(update), donate_argnums=0), True),
    "donated to fuse in a loop": (
        lambda: jax.jit(in_a_loop(jaxfuse.fuse(update, donate_argnums=0)), donate_argnums=0),
        True,
    ),
    "a carry inside": (lambda: jax.jit(jaxfuse.fuse(in_a_loop(update)), donate_argnums=0), True),
    "a dying product": (lambda: jax.jit(jaxfuse.fuse(lambda x, y: jnp.tanh(x @ y.T))), True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_program_holds_no_copy(name, launches):
    make, in_place = PROGRAMS[name]
    with regardless_of_profit():
        text = make().lower(ARRAY, ARRAY).compile().as_text()
    assert not re.search(r"f32\[512,\d+\]\S* copy(-start)?\(", text)
    assert [bool(kernel.in_place) for kernel in launches] == [in_place]


@pytest.mark.parametrize("length", [12288, 32768, 50257, 131072, 300001, 1000003])
def test_long_rows_are_right_and_repeatable(length, launches):
    def function(x):
        return jax.nn.softmax(x), jnp.argmax(x, -1)

    x = np.random.default_rng(length).normal(size=(140, length)).astype(np.float32)
    on_device, fused = jnp.asarray(x), jaxfuse.fuse(function)
    (first, best), (second, _) = jax.device_get([fused(on_device), fused(on_device)])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(best, x.argmax(-1))
    exact = np.exp(x[::23].astype(np.float64))
    np.testing.assert_allclose(first[::23], exact / exact.sum(-1, keepdims=True), rtol=1e-5)
    assert launches
