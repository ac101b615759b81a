"""JAX's local settings hold where the user made them, and reach nothing of jaxfuse's own."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.jet import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import emulator
import jaxfuse
from common import array, assert_trees_close
from jaxfuse import compat
from jaxfuse.frontend import jaxprs
from sharding.meshes import compare, make_mesh, normal, place

pytestmark = [pytest.mark.jax_facing, pytest.mark.filterwarnings("error:Explicitly requested")]

X = np.linspace(-1, 2, 131, dtype=np.float32)
TINY = np.float64(1e-9)  # lost beside 1 in float32, and narrowed wherever x64 is off

AMBIENT = {
    "x64": jax.enable_x64,
    "precision": partial(jax.default_matmul_precision, "highest"),
    "ranks": partial(jax.numpy_rank_promotion, "raise"),
    "dtypes": partial(jax.numpy_dtype_promotion, "strict"),
    "debug_nans": partial(jax.debug_nans, True),
    "compile_time": jax.ensure_compile_time_eval,
    "disable_jit": jax.disable_jit,
    "threefry": partial(jax.threefry_partitionable, False),
}
every_ambient = pytest.mark.parametrize("ambient", AMBIENT.values(), ids=AMBIENT)

assert_close = partial(assert_trees_close, rtol=1e-5, atol=1e-6)


def last_equation(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


def in_float64(function):
    def wide(x):
        with jax.enable_x64():
            return function(x.astype("float64")).astype("float32")

    return wide


# ---- What jaxfuse traces and binds for itself ----


@every_ambient
def test_own_code_is_traced_alike_under_any_setting(ambient):
    eqn = last_equation(jnp.dot, array(3, 3), array(3, 3))

    def own(a, b):
        (batched,) = jax.vmap(lambda a: compat.rebind(eqn, [a, b]))(a[None])
        counted = lax.fori_loop(0, 2, lambda _, c: c + jnp.arange(3), batched)
        return [counted + jnp.log(jnp.float32(-1))]

    avals = [atom.aval for atom in eqn.invars]
    expected = compat.trace_like(eqn, own, avals)
    with ambient():
        traced = compat.trace_like(eqn, own, avals)
    assert str(traced) == str(expected)
    assert {e.ctx for e in traced.eqns} == {eqn.ctx}


def test_own_code_is_wide_where_the_equation_is_at_any_depth():
    widen = in_float64(lambda x: x + TINY)
    cast = jax.make_jaxpr(widen)(X).eqns[0]
    branch = last_equation(lambda x: lax.cond(x[0] > 0, widen, jnp.sin, x), X)
    for eqn in (cast, branch):
        assert compat.trace_like(eqn, lambda: [jnp.zeros(())], []).out_avals[0].dtype == "float64"


@every_ambient
def test_lowering_under_any_setting_gives_the_same_results(backend, launches, ambient):
    def f(key, x):
        table = jnp.sort(jnp.cos(jnp.arange(131.0)))  # a kernel and a step with no operand
        return jax.nn.softmax(x * table + jax.random.uniform(key, x.shape)), (x * x).argmax()

    args = jax.random.key(0), X
    traced = jax.jit(jaxfuse.fuse(f)).trace(*args)
    with ambient():
        lowered = traced.lower()
    assert_close(lowered.compile()(*args), jax.jit(f)(*args))
    assert launches


@pytest.mark.parametrize("fallback", ["numpy", "xla"])
def test_an_effect_on_constants_does_not_run_while_lowering(fallback):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, 1)
        return x * x

    traced = jax.jit(jaxfuse.fuse(f, fallback=fallback)).trace(X)
    with jax.ensure_compile_time_eval():
        traced.lower()
    jax.effects_barrier()
    assert not seen


# ---- A local enable_x64 ----


def beside_a_product(x):
    return jnp.tanh((x + 1e9) @ jnp.ones(131) - 1e9 * 131 - 65) * jnp.sin(x + 1e9)


def in_a_branch(x):
    return lax.cond(x[0] < 0, lambda: jnp.sort((x + TINY) - x) * 1e9, lambda: x)


@pytest.mark.parametrize("function", [beside_a_product, in_a_branch])
@pytest.mark.parametrize("outside", [False, True], ids=["off", "on"])
def test_float64_inside_a_function(backend, launches, function, outside):
    with jax.enable_x64(outside):
        f = in_float64(function)
        assert_trees_close(jaxfuse.fuse(f)(X), jax.jit(f)(X), rtol=1e-3, atol=1e-4)
    assert launches


def test_a_branch_that_returns_a_float64_constant(backend, launches):
    def f(x):
        return (lax.cond(x[0] < 0, lambda: (1 + TINY, jnp.sort(x)), lambda: (TINY, x))[0] - 1) * 1e9

    assert_close(jaxfuse.fuse(in_float64(f))(X), 1.0)
    assert launches


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum()), jax.checkpoint],
    ids=["jit", "vmap", "grad", "checkpoint"],
)
def test_float64_inside_a_transformed_function(backend, launches, transform):
    f = in_float64(lambda x: jnp.sin(x + 1e9) * x)
    assert_close(transform(jaxfuse.fuse(f))(X), transform(jax.jit(f))(X))
    assert launches


def test_64_bit_operands_and_results_of_kernels(backend, launches):
    with jax.enable_x64():
        x, n = jnp.asarray(normal(256, 128), "float64") + 1e9, jnp.arange(5) << 40

    def f(x, n):
        with jax.enable_x64():
            return (x * 0.1).sum(), n * 3, lax.complex(x[0], x[1]) * 2

    assert_trees_close(jaxfuse.fuse(f)(x, n), jax.jit(f)(x, n), rtol=1e-13, atol=0)
    assert launches


def test_a_float64_array_that_a_32_bit_function_closes_over(backend, launches):
    table = np.linspace(0, 1, 131)
    f = lambda x: jax.jit(lambda x: jnp.sin(x) * table)(x) + table
    assert_close(jaxfuse.fuse(f)(X), jax.jit(f)(X))
    assert launches


def test_32_bits_inside_a_64_bit_program(backend, launches):
    def f(x):
        with jax.enable_x64(False):
            return jnp.sort(x * 0.1 + jnp.arange(131)), lax.fori_loop(0, 3, lambda i, c: c + i, x)

    with jax.enable_x64():
        assert_close(jaxfuse.fuse(f)(X), jax.jit(f)(X))
    assert launches


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max])
@pytest.mark.parametrize("ambient", [contextlib.nullcontext, AMBIENT["compile_time"]])
def test_a_float64_reduction_across_devices(kind, reduce, ambient):
    def f(x):
        with jax.enable_x64():
            return reduce(x.astype("float64") + 1e9 + lax.broadcasted_iota("float64", x.shape, 0))

    mesh = make_mesh(kind)
    with emulator.emulated() as kernels, jax.set_mesh(mesh):
        x = place(mesh, normal(256, 128), "x")
        with ambient():
            compare(f, x, tolerance=1e-13)
    assert len(kernels.received) == 4


# Like many primitives of libraries, it asks which dtypes there are.
double_p = Primitive("double")
double_p.def_abstract_eval(lambda x: x.update(dtype=jax.dtypes.canonicalize_dtype(x.dtype)))
mlir.register_lowering(double_p, mlir.lower_fun(lambda x: lax.add(x, x), multiple_results=False))
ad.deflinear2(double_p, lambda cotangent, _: [double_p.bind(cotangent)])


@pytest.mark.parametrize("way", ["numpy", "xla", "disabled"])
def test_a_primitive_whose_type_depends_on_x64(monkeypatch, way):
    monkeypatch.setenv(
        *(("JAXFUSE_DISABLE", "1") if way == "disabled" else ("JAXFUSE_FALLBACK", way))
    )
    f = in_float64(lambda x: (double_p.bind(x + TINY) - 2 * x) * 1e9)
    assert_close(jaxfuse.fuse(f)(X), jax.jit(f)(X))


def test_jet_of_float64_inside_a_function(launches):
    f, series = in_float64(lambda x: jnp.sin(x + TINY)), ((X, X),)
    assert_close(jet(jaxfuse.fuse(f), (X,), series), jet(f, (X,), series))
    assert launches


def test_the_tools_take_float64_results_where_x64_is_off(untimed):
    def f(x):
        with jax.enable_x64():
            return jnp.sin(x.astype("float64"))

    jaxfuse.testing.assert_parity(f, X, grad=True)
    assert jaxfuse.explain(f, X).kernels[0].results == ("float64[131]",)
    assert jaxfuse.benchmark(f, X).least_bytes == 131 * 12


# ---- Users' references, which are traced long after the call ----


def nudge_reference(x):
    return (x + TINY - x) * 1e9 * x


nudge = jaxfuse.elementwise("(x + 1e-9 - x) * 1e9 * x")(nudge_reference)


def as_kernel(reference):
    kernel = jaxfuse.source_kernel("// never compiled", "k", reference=reference)
    return lambda x: kernel(x, out=jax.ShapeDtypeStruct(x.shape, x.dtype), grid=1, block=1)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.vmap, lambda f: lambda x: jax.jvp(f, (x,), (x,))],
    ids=["plain", "vmap", "jvp"],
)
def test_an_op_under_a_local_x64(backend, launches, transform):
    expected = transform(in_float64(nudge_reference))(X)
    assert_close(transform(jaxfuse.fuse(in_float64(nudge)))(X), expected)
    assert launches


@pytest.mark.parametrize("op", [nudge, as_kernel(nudge_reference)], ids=["op", "kernel"])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())],
    ids=["plain", "vmap", "grad"],
)
def test_a_reference_in_xla_under_a_local_x64(op, transform):
    with jax.default_device(jax.devices("cpu")[0]):
        result = transform(jax.jit(in_float64(op)))(X)
    assert_close(result, transform(in_float64(nudge_reference))(X))


@pytest.mark.parametrize("make", [jaxfuse.elementwise("x"), as_kernel], ids=["op", "kernel"])
@pytest.mark.parametrize(("inside", "outside"), [("highest", None), (None, "highest")])
def test_a_reference_has_the_precision_of_its_call(make, inside, outside):
    op = make(lambda x: jnp.dot(x[..., None] * jnp.ones(2), jnp.ones(2)))

    @jax.jit
    def f(x):
        with jax.default_matmul_precision(inside):
            return op(x)

    with jax.default_matmul_precision(outside):
        jaxpr = jax.make_jaxpr(lambda x: jax.jvp(f, (x,), (x,)))(X)
        text = f.trace(X).lower(lowering_platforms=("cpu",)).as_text()
    assert ("HIGHEST" in text) == (inside == "highest")
    if inside:  # JAX's own rules give a product with no precision the one in force
        products = [e for e in jaxprs.all_equations(jaxpr) if e.primitive.name == "dot_general"]
        assert products and all(e.params["precision"] for e in products)


def test_a_reference_may_promote_as_its_call_allowed():
    op = jaxfuse.elementwise("x * 2")(lambda x: x * jnp.int32(2))

    def f(x):
        with jax.numpy_dtype_promotion("standard"):
            return op(x)

    with jax.numpy_dtype_promotion("strict"):
        assert_close(jaxfuse.fuse(f)(X), 2 * X)


def test_a_kernel_with_no_operand_at_compile_time():
    kernel = jaxfuse.source_kernel("// never compiled", "k", reference=lambda: jnp.ones(3))
    with jax.default_device(jax.devices("cpu")[0]), jax.ensure_compile_time_eval():
        assert_close(kernel(out=array(3), grid=1, block=1), np.ones(3, np.float32))
