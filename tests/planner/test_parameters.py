"""A rule honours each parameter of its equation, or leaves the equation to XLA and says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfuse import compat
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.refusal import Cause
from jaxfuse.planner.setting import Setting, Target
from planner.helpers import assert_as_in_jax, kernels_of, reasons_of, whole_numbers

pytestmark = pytest.mark.jax_facing

X = np.linspace(-1, 2, 6, dtype=np.float32)
INDICES = np.array([1, 7, -9, 3], np.int32)


def in_a_loop(step):
    return lambda x: lax.fori_loop(0, 4, step, x)


def test_a_scatter_that_applies_a_function():
    function = in_a_loop(lambda i, y: y.at[i].apply(jnp.cos))
    assert "update_jaxpr" in reasons_of(function, X)["scan"]
    assert_as_in_jax(function, X, rtol=1e-6)


@pytest.mark.parametrize("update", ["set", "add", "subtract", "multiply", "min", "max"])
@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_a_scatter_out_of_range(backend, launches, update, mode):
    function = in_a_loop(lambda i, y: getattr(y.at[4 * i - 7], update)(0.5, mode=mode))
    assert_as_in_jax(function, X)
    assert any(kernel.plans[0].loops for kernel in launches)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("float32", None), ("float32", 0.1), ("int8", None), ("bool", None), ("bfloat16", -2)],
)
def test_the_fill_value_of_a_gather(backend, launches, dtype, fill):
    def function(x, i):
        return x.at[i].get(mode="fill", fill_value=fill).astype(jnp.float32) * 2

    assert_as_in_jax(function, whole_numbers(6).astype(dtype), np.resize(INDICES, 64))
    assert launches


def test_keys_that_are_taken_out_of_range(backend, launches):
    def function(key, i):
        return jax.vmap(jax.random.bits)(jnp.take(jax.random.split(key, 4), i))

    assert_as_in_jax(function, jax.random.key(0), INDICES)
    assert launches


def test_a_product_of_floats_with_an_integer_result():
    def function(a):
        step = lambda c, _: (c + 1, lax.dot(a * c, a, preferred_element_type=jnp.int32))
        return lax.scan(step, 1.0, length=3)[1]

    assert "from float32 to int32" in reasons_of(function, X)["scan"]
    with jax.default_device(jax.devices("cpu")[0]):  # not every platform has such a product
        assert_as_in_jax(function, X)


def test_a_product_that_widens(backend, launches):
    def function(a):
        step = lambda c, _: (c * 2, lax.dot(a * c, a, preferred_element_type=jnp.int32))
        return lax.scan(step, jnp.int8(1), length=3)[1]

    assert_as_in_jax(function, np.full(6, 40, np.int8))
    assert launches[0].plans[0].loops


@pytest.mark.parametrize(
    "algorithm",
    [lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), lax.DotAlgorithmPreset.F16_F16_F32],
)
def test_a_product_with_an_algorithm(algorithm):
    function = in_a_loop(lambda _, y: jnp.dot(jnp.outer(y, y), y, precision=algorithm))
    assert "does not know its parameter precision" in reasons_of(function, X)["scan"]


def test_a_function_with_a_stated_accuracy():
    function = lambda x: lax.exp(x, accuracy=lax.Tolerance(atol=1e-9)) + 1
    assert "does not know its parameter accuracy" in reasons_of(function, X)["exp"]


EQUATIONS = {
    "sin": jnp.sin,
    "reduce_sum": jnp.sum,
    "rev": lambda x: lax.rev(x, [0]),
    "gather": lambda x: x[INDICES],
    "scan": in_a_loop(lambda _, y: y * 2),
    "while": lambda x: lax.while_loop(lambda y: y < 9, lambda y: y + 1, x[0]),
    "custom_jvp_call": jax.nn.relu,
}


@pytest.mark.parametrize("primitive", EQUATIONS)
@pytest.mark.parametrize("value", [None, 1])
def test_a_parameter_that_a_later_jax_adds(monkeypatch, primitive, value):
    monkeypatch.setattr(compat, "dce", lambda jaxpr: jaxpr)  # today's JAX would object

    def later(eqn):
        is_it = eqn.primitive.name == primitive
        return eqn.replace(params=eqn.params | {"novelty": value}) if is_it else eqn

    traced = jax.make_jaxpr(EQUATIONS[primitive])(X)
    jaxpr = traced.jaxpr.replace(eqns=list(map(later, traced.jaxpr.eqns)))
    program = plan_program(
        jax.extend.core.ClosedJaxpr(jaxpr, traced.consts), "f", Setting(), Target()
    )
    (refusal,) = (node.refusal for node in program.graph.nodes if node.kind == primitive)
    assert (refusal.cause, refusal.facts["name"]) == (Cause.UNKNOWN_PARAMETER, "novelty")


def test_a_library_primitive_with_the_name_of_one_of_jax():
    impostor = Primitive("sin")
    impostor.def_abstract_eval(lambda x: x)
    mlir.register_lowering(impostor, mlir.lower_fun(jnp.cos, multiple_results=False))
    function = lambda x: impostor.bind(x) * 2
    assert not any("sin" in kernel.ops for kernel in kernels_of(function, X))
    assert_as_in_jax(function, X, rtol=1e-6)
