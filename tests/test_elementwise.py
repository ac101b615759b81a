"""Users' own ops: in NumPy, in kernels, in XLA and under transformations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import emulator
import jaxfuse
from common import assert_trees_close
from jaxfuse.testing import assert_parity

X, Y = np.random.default_rng(0).normal(size=(2, 6, 20)).astype(np.float32)


@jaxfuse.elementwise(cuda="x > 0 ? x : T(slope) * x")
def leaky(x, *, slope=0.1):
    """A leaky ReLU."""
    return jnp.where(x > 0, x, slope * x)


@jaxfuse.elementwise(
    cuda="blend(a, b, t) * scale  // a comment may end it",
    preamble="template <class T> __device__ T blend(T a, T b, T t) { return a + t * t * (b - a); }",
)
def ease(a, b, t=0.5, *, scale=1):
    return (a + t * t * (b - a)) * scale


def plain_ease(a, b, t=0.5):
    return ease.__wrapped__(a, b, t)


@pytest.fixture
def in_kernels():
    with emulator.kernels():
        yield


@pytest.fixture
def compile_for_gpu(monkeypatch):
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "90")

    def lower(function, *args):
        fused = jax.jit(jaxfuse.fuse(function, fallback="error"))
        return fused.trace(*args).lower(lowering_platforms=("cuda",)).as_text()

    return lower


assert_close = partial(assert_trees_close, rtol=1e-5, atol=1e-6)


def test_ops_join_a_chain_and_broadcast(backend, launches):
    def chain(x, row, column):
        return jnp.tanh(ease(leaky(x, slope=0.25), row, t=column, scale=2)) + ease(x, 1)

    column = Y[:, :1]
    expected = np.tanh(2 * plain_ease(np.maximum(X, X / 4), Y[0], column)) + plain_ease(X, 1)
    assert_close(jaxfuse.fuse(chain)(X, Y[0], column), expected)
    assert len(launches) == 1
    assert {"leaky", "ease"} < set(jaxfuse.explain(chain, X, Y[0], column).kernels[0].ops)


def test_a_loop_and_its_gradient_stay_whole(backend):
    def run(h, xs):
        return lax.scan(lambda h, x: (leaky(ease(h, x)), h), h, xs)

    assert_parity(run, Y[0], X, grad=True)
    report = jaxfuse.explain(jax.grad(jaxfuse.fuse(lambda *args: run(*args)[0].sum())), Y[0], X)
    assert "scan" not in [left.primitive for left in report.left_to_xla]


def test_kernels_run_the_cuda_and_all_else_the_reference(backend):
    differing = jaxfuse.elementwise("x + 1")(lambda x: x + 2)
    assert_close(jaxfuse.fuse(differing)(X), X + (1 if backend == "kernels" else 2))
    for outside in (differing, jax.jit(differing)):
        assert_close(outside(X), X + 2)


def derivatives(op):
    total = lambda a, t: op(a, Y, t).sum()
    return lambda a, t: (
        jax.grad(total, (0, 1))(a, t),
        jax.grad(lambda t: jax.grad(total, 1)(a, t).sum())(t),
        jax.jvp(lambda t: op(a, 2, t), (t,), (t,)),
        jax.vmap(op, (1, None, 0))(a, Y[:, 0], t),
        jax.vmap(jax.vmap(op, (0, None)), (None, 0), 1)(a, t),
    )


@pytest.mark.jax_facing
def test_derivatives_and_vmap(backend, launches):
    expected = jax.jit(derivatives(plain_ease))(X, Y[0])
    assert_close(jax.jit(derivatives(jaxfuse.fuse(ease)))(X, Y[0]), expected)
    assert launches
    assert_close(jax.jit(derivatives(ease))(X, Y[0]), expected)


@pytest.mark.jax_facing
def test_a_reference_keeps_its_own_derivative_rule(launches):
    @jax.custom_vjp
    def spike(x):
        return (x > 0).astype(x.dtype)

    spike.defvjp(lambda x: (spike(x), x), lambda x, g: (g * x,))
    op = jaxfuse.elementwise("T(x > 0)")(lambda x: spike(x))
    assert_close(jax.grad(jaxfuse.fuse(lambda x: op(x).sum()))(X), X)
    assert launches


def test_a_backward_pass_recomputes_the_op():
    _, pullback = jax.vjp(jaxfuse.fuse(lambda x: jnp.sin(leaky(x)) * x), X)
    assert [leaf.shape for leaf in jax.tree.leaves(pullback)] == [X.shape]


def test_narrow_floats_compute_in_float_and_round_once(backend, launches):
    dtypes = (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn)
    op = jaxfuse.elementwise("(x + big) - big + x * x")(
        lambda x, *, big=4096: x + big - big + x * x
    )
    arrays = [X.astype(dtype) for dtype in dtypes]
    results = jaxfuse.fuse(lambda *xs: [op(x) for x in xs])(*arrays)
    for x, result in zip(arrays, results):
        wide = x.astype(np.float32)
        assert result.dtype == x.dtype
        np.testing.assert_array_equal(result, (wide + 4096 - 4096 + wide * wide).astype(x.dtype))
    assert launches


def test_integers_booleans_doubles_and_complex_numbers(backend, launches):
    mix = jaxfuse.elementwise("x ^ (x >> by)")(lambda x, *, by=3: x ^ (x >> by))
    above = jaxfuse.elementwise("x > y")(lambda x, y: x > y)
    norm = jaxfuse.elementwise("z.re * z.re + z.im * z.im")(lambda z: z.real**2 + z.imag**2)
    n, wide = np.arange(-20, 20, dtype=np.int8), X.astype(np.float64)
    with jax.enable_x64():
        results = jaxfuse.fuse(
            lambda n, x, z: (mix(n), above(n, 2.5), leaky(n), leaky(x), norm(z))
        )(n, wide, X + 1j * Y)
    floats = np.maximum(n, 0.1 * n)  # float64, as `0.1 * n` is in JAX under x64
    assert_close(
        results, (n ^ (n >> 3), n > 2.5, floats, np.maximum(wide, 0.1 * wide), X**2 + Y**2)
    )
    np.testing.assert_array_equal(results[3], np.maximum(wide, 0.1 * wide))
    assert launches


@pytest.mark.jax_facing
@pytest.mark.parametrize(
    "operands",
    [
        (X, 2),
        (X.astype(jnp.bfloat16), 2.0),
        (X.astype(np.float16), Y),
        (X > 0, np.int8(3)),
        (1.0, 2),
        (1.0, 2.0),
    ],
)
def test_promotion_is_that_of_jax(operands):
    op = jaxfuse.elementwise("a + b")(lambda a, b: a + b)
    got, want = jax.eval_shape(op, *operands), jax.eval_shape(jnp.add, *operands)
    assert (got.shape, got.dtype, got.weak_type) == (want.shape, want.dtype, want.weak_type)


def test_a_reference_may_branch_and_loop_on_its_element(backend):
    @jaxfuse.elementwise("halve(x)", "__device__ T halve(T x) { while (x > 1) x /= 2; return x; }")
    def halve(x):
        return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    assert_parity(lambda x: halve(x * 100), X)


def test_integers_stay_where_the_reference_needs_them(backend, launches):
    digit = jaxfuse.elementwise("float(x % 10) / 8")(lambda x: x % 10 / 8)
    unit = jaxfuse.elementwise("(x >> 8) * 0x1p-24f")(lambda x: (x >> 8) / 2**24)
    n = np.array([123456789, 16777217], np.uint32)
    expected = np.float32([9 / 8, 7 / 8]), ((n >> 8) / 2**24).astype(np.float32)
    assert_close(jaxfuse.fuse(lambda n: (digit(n), unit(n)))(n), expected)
    assert launches


def test_a_reference_may_widen_its_result(backend, launches):
    square = jaxfuse.elementwise("x * x")(lambda x: x.astype(jnp.float32) ** 2)
    assert_close(jaxfuse.fuse(square)(np.float16([300])), np.float32([90000]))
    assert launches


def test_a_reference_may_use_another_op(backend, launches):
    twice = jaxfuse.elementwise("x > 0 ? x : x / 4")(
        lambda x: leaky(leaky(x, slope=0.5), slope=0.5)
    )
    assert_close(jaxfuse.fuse(twice)(X), np.maximum(X, X / 4))
    assert launches


@pytest.mark.jax_facing
def test_a_linear_op_transposes(launches):
    scale = jaxfuse.elementwise("a * x")(lambda a, x: a * x)
    transposed = jax.linear_transpose(jaxfuse.fuse(lambda x: scale(Y, x)), X[0])
    assert_close(transposed(X), ((X * Y).sum(0),))
    assert launches


def test_a_preamble_s_headers_are_keyed_and_stay_under_their_guards(compile_for_gpu, tmp_path):
    header, modules = tmp_path / "gain.cuh", set()
    preamble = f"""
    /* #include <absent> */
    #ifndef __CUDACC_RTC__
    #include <cmath>
    #endif
    #ifndef OWN
    #define OWN
    #include "{header}"
    __device__ T amplified(T x) {{ return x * gain; }}
    #endif"""
    for gain in (2, 3):
        header.write_text(f"constexpr float gain = {gain};")
        op = jaxfuse.elementwise("amplified(x)", preamble)(lambda x: x)
        modules.add(re.search(r'hash = "\w+"', compile_for_gpu(op, X))[0])
    assert len(modules) == 2


def test_ops_share_a_header_only_if_they_set_it_up_alike(compile_for_gpu, tmp_path):
    def including(folder, scale):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "api.cuh").write_text('#include "impl.cuh"')
        body = f"#pragma once\n__device__ float {folder}(float x) {{ return x * SCALE; }}"
        (tmp_path / folder / "impl.cuh").write_text(body)
        include = f'#include "{tmp_path / folder}/api.cuh" /* a comment\n of two lines */'
        return jaxfuse.elementwise(f"{folder}(x)", f"#define SCALE {scale}\n{include}")(lambda x: x)

    first, other, clashing = including("p", 2), including("q", 3), including("p", 3)
    assert "@jaxfuse" in compile_for_gpu(lambda x: first(x) + other(x), X)
    with pytest.raises(jaxfuse.JaxfuseError, match=r"include impl\.cuh under different macros"):
        compile_for_gpu(lambda x: first(x) + clashing(x), X)


def scaling(factor):
    preamble = f"#define FACTOR {factor}\n__device__ T scaled(T x) {{ return x * FACTOR; }}"
    return jaxfuse.elementwise("scaled(x)", preamble)(lambda x: x * factor)


def test_equal_names_and_other_options_never_collide(in_kernels, launches):
    ops = [scaling(2), scaling(3), lambda x: leaky(x, slope=0.0), lambda x: leaky(x, slope=-0.0)]
    results = jaxfuse.fuse(lambda *xs: [op(x) for op, x in zip(ops, xs)])(*[-abs(X)] * 4)
    assert_close(results[:2], [-2 * abs(X), -3 * abs(X)])
    assert np.signbit(results[2]).all() and not np.signbit(results[3]).any()
    assert len(launches) == 1


def test_options_count_by_their_bits(in_kernels, launches):
    pick = jaxfuse.elementwise("copysignf(x, k)")(lambda x, *, k: jnp.copysign(x, k))
    options = [np.nan, -np.nan, np.float32(0.0), np.float32(-0.0)]
    with np.printoptions(legacy="1.13"):
        results = jaxfuse.fuse(lambda x: [pick(x, k=k) for k in options])(X)
    assert_close(results, [abs(X), -abs(X)] * 2)
    assert launches


@pytest.mark.jax_facing
def test_sharded_operands(in_kernels, launches):
    rows = PartitionSpec("rows")
    mesh = Mesh(jax.devices("cpu")[:2], ("rows",))
    sharded = jax.shard_map(
        jaxfuse.fuse(ease), mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows
    )
    gradient = lambda op: jax.jit(jax.value_and_grad(lambda *xs: op(*xs).sum(), (0, 1)))
    expected = gradient(plain_ease)(X, Y[0])
    assert_close(gradient(sharded)(X, Y[0]), expected)
    explicit = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(explicit):
        x = jax.device_put(X, NamedSharding(explicit, rows))
        assert_close(gradient(jaxfuse.fuse(ease))(x, Y[0]), expected)
        assert_close(jaxfuse.fuse(ease)(x, Y), plain_ease(X, Y))
    assert launches


def test_nvrtc_compiles_ops_and_names_stay_out_of_the_code(compile_for_gpu):
    def odd(x, größe, float, *, unused=1, limit=np.inf, flag=True):
        return jnp.minimum(x, limit)

    odd.__name__ = 'é"; }\n#error'
    op = jaxfuse.elementwise(
        "flag ? __half2float(__float2half(fminf(x, limit))) : x", "#include <cuda_fp16.h>"
    )(odd)
    function = lambda x, h: (op(x, 1, 2) + scaling(2)(x) + scaling(3)(x), ease(leaky(h), h))
    arguments = X, X.astype(jnp.bfloat16)
    assert "custom_call @jaxfuse" in compile_for_gpu(function, *arguments)
    (kernel,) = jaxfuse.explain(function, *arguments).kernels
    assert kernel.source.isascii() and "#error" not in kernel.source
    assert "unused" not in kernel.source


@pytest.mark.parametrize(
    ("cuda", "preamble", "where"),
    [
        ("x +\n  missing", "", r"broken\.cuda\(2\)"),
        (
            "f(x)",
            "#include <cuda_fp16.h>\n\n__device__ T f(T) { return missing; }",
            r"preamble\(3\)",
        ),
    ],
)
def test_a_compile_error_points_at_the_users_lines(compile_for_gpu, cuda, preamble, where):
    @jaxfuse.elementwise(cuda, preamble)
    def broken(x):
        return x

    with pytest.raises(jaxfuse.JaxfuseError, match=rf"(?s){where}.*missing.*test_elementwise\.py"):
        compile_for_gpu(lambda x: broken(x), X)


def test_an_op_keeps_its_name_and_docstring():
    assert (leaky.__name__, leaky.__doc__) == ("leaky", "A leaky ReLU.")


define = jaxfuse.elementwise("x")


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: jaxfuse.elementwise(lambda x: x), TypeError, "takes CUDA as text"),
        (lambda: jaxfuse.elementwise("return x;"), ValueError, "one expression"),
        (lambda: jaxfuse.elementwise(" "), ValueError, "one expression"),
        (lambda: define(3), TypeError, "decorates a function"),
        (lambda: define(lambda *xs: 0), TypeError, "name each of its parameters"),
        (lambda: define(lambda *, x: x), TypeError, "at least one operand"),
        (lambda: define(lambda T: T), ValueError, "parameter T"),
        (lambda: define(lambda x: (x, x))(X), TypeError, "one number for each element"),
        (lambda: define(lambda x: x + Y)(X), TypeError, r"returns float32\[6, 20\]"),
        (lambda: define(lambda x: jax.debug.print("") or x)(X), TypeError, "has effects"),
        (lambda: jax.jit(lambda y: define(lambda x: x + y)(X))(1.0), TypeError, "closes over"),
        (lambda: define(lambda x: x)(jnp.zeros(2, jnp.int4)), TypeError, "int4"),
        (lambda: leaky(X, 0.2), TypeError, r"leaky\(x, \*, slope=0.1\): too many"),
        (lambda: define(lambda x, n: jnp.ldexp(x, n))(X, 2), ValueError, "promoted alike"),
        (lambda: leaky([1.0]), TypeError, "Operand x of leaky"),
        (lambda: leaky(X, slope="1); //"), TypeError, "Option slope of leaky.*not str"),
        (lambda: leaky(X, slope=1 << 70), OverflowError, "64 bits"),
        (lambda: jaxfuse.fuse(leaky)(X, slope=0.2), TypeError, "is static.*not an array"),
        (lambda: ease(X, X.T), ValueError, "Incompatible shapes"),
    ],
)
def test_misuse_gets_a_clear_error(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
