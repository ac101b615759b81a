"""Programs that NVRTC once miscompiled. The emulator cannot show that, so the PTX is read too."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode
from planner.helpers import assert_as_in_jax, kernels_of, whole_numbers


def ptx_of(function, *args):
    if problem := runtime.missing():
        pytest.skip(problem)
    (kernel,) = kernels_of(function, *args)
    code = DeviceCode(kernel.name, kernel.source, included(kernel.source), (1, 1, 1), (1, 1, 1))
    return runtime.compile_all([code], 90)[0].ptx.decode()


def sums_of_products(result):
    def function(x):
        columns = [(x[:, k] * 2).astype(result) * x[:, k].astype(result) for k in range(4)]
        return sum(columns[1:], columns[0])

    return function


@pytest.mark.parametrize("result", ["int16", "int32", "uint32", "int64"])
def test_products_of_bytes_are_not_packed(backend, launches, result):
    function, x = sums_of_products(result), whole_numbers(4096, 4, dtype=np.int8)
    with jax.enable_x64():
        assert_as_in_jax(function, x)
        assert launches
        assert not re.search("dp[24]a", ptx_of(function, x))


def fills_from_the_end(x):
    def step(h, _):
        _, ys = lax.scan(lambda h, a: ((h * a + 1) % 13,) * 2, h, x, reverse=True)
        return ys[1], None

    return jax.vmap(lambda h: lax.scan(step, h, length=20)[0])(jnp.arange(4096))


def test_a_load_waits_for_stores_that_run_backwards(backend, launches):
    x = whole_numbers(256, dtype=np.int32)  # too many steps to unroll wholly
    assert_as_in_jax(fills_from_the_end, x)
    assert any(kernel.plans[0].loops for kernel in launches)
    assert "ld.local" in ptx_of(fills_from_the_end, x)


def stacks_in_reverse(xs):
    return lax.scan(lambda h, x: (h + x,) * 2, xs[0], xs, reverse=True)[1]


def writes_twice(xs):
    return lax.fori_loop(0, 90, lambda i, y: y.at[99 - i].set(xs[i]).at[97 - i].set(i), xs)


def writes_again_on_the_next_step(xs):
    return lax.fori_loop(0, 90, lambda i, y: y.at[99 - i // 2].set(xs[i]), xs)


def reads_back(xs):
    return lax.fori_loop(0, 90, lambda i, y: y.at[98 - i].set(y[99 - i] + xs[i]), xs)


@pytest.mark.parametrize(
    ("function", "order_matters"),
    [
        (stacks_in_reverse, False),
        (writes_twice, True),
        (writes_again_on_the_next_step, True),
        (reads_back, True),
    ],
)
def test_a_stride_is_hidden_only_where_order_matters(backend, launches, function, order_matters):
    xs = whole_numbers(100, 256, dtype=np.int32)
    assert_as_in_jax(function, xs)
    assert any(kernel.plans[0].loops for kernel in launches)
    assert any("ptx::opaque" in k.source for k in kernels_of(function, xs)) == order_matters


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64"])
def test_extrema_in_a_loop_are_opaque_but_for_clamps(backend, launches, dtype):
    def function(xs):
        step = lambda s, x: (jnp.maximum(jnp.minimum(s + 1, x * 30), 2), None)
        return lax.scan(step, xs[0], xs)[0]

    with jax.enable_x64():
        xs = whole_numbers(20, 64, dtype=dtype)
        assert_as_in_jax(function, xs)
        (kernel,) = kernels_of(function, xs)
        assert launches and ptx_of(function, xs)
    assert "opaque(jf::min" in kernel.source and "opaque(jf::max" not in kernel.source
