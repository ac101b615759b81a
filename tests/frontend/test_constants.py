"""NumPy arrays that a function closes over. One that holds a single value is no operand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfuse
from common import assert_trees_close, run_python

pytestmark = pytest.mark.jax_facing

X = np.linspace(-1, 1, 6, dtype=np.float32)


def operands_of(function):
    (kernel,) = jaxfuse.explain(function, X).kernels
    return sorted(kernel.operands)


def test_numpy_indices_need_a_mask_only_if_some_are_negative():
    assert operands_of(lambda x: x[np.array([3, 0, 1])] * 2) == ["float32[6]", "int32[3]"]
    assert "bool[3]" in operands_of(lambda x: x[np.array([3, -1, 1])] * 2)


@pytest.mark.parametrize(
    ("table", "is_operand"),
    [
        (np.full(6, 0.3, np.float32), False),
        (np.full(6, -0.0, np.float32), False),
        (np.full(6, np.nan, np.float32), False),
        (np.full(6, 0.3, jnp.bfloat16), False),
        (np.full(12, -7, np.int8)[::2], False),
        (np.array([0.0, 0.0, -0.0, 0.0, 0.0, 0.0], np.float32), True),
    ],
)
def test_a_table_keeps_its_bits(backend, launches, table, is_operand):
    def function(x):
        return jnp.where(x > -2, table, x.astype(table.dtype))

    assert len(operands_of(function)) == 1 + is_operand
    assert np.asarray(jaxfuse.fuse(function)(X)).tobytes() == table.tobytes()
    assert launches


def test_under_enable_and_transformations(backend, launches):
    def loss(x):
        return (jnp.sin(x[np.array([3, 0, 3])]) * np.full(3, 0.5, np.float32)).sum()

    xs = np.stack([X, 2 * X])
    want = jax.jit(jax.vmap(jax.grad(loss)))(xs)
    assert_trees_close(jax.vmap(jax.grad(jaxfuse.fuse(loss)))(xs), want, rtol=1e-6, atol=1e-6)
    launches.clear()
    want = jax.jit(loss)(X)
    with jaxfuse.enable(fallback="numpy"):
        assert_trees_close(jax.jit(loss)(X), want, rtol=1e-6, atol=1e-6)
    assert [len(kernel.inputs) for kernel in launches] == [2]  # `X` and the indices


def test_a_jitted_helper_has_its_own():
    helper = jax.jit(lambda x: x[np.array([3, 0, 1])])
    assert operands_of(lambda x: helper(x) * 2) == ["float32[6]", "int32[3]"]


def test_enable_survives_a_constant_that_jax_hoists_twice():
    script = """if True:
        import warnings, jax, jaxfuse, numpy as np
        table = np.arange(64, dtype=np.float32)
        with warnings.catch_warnings(record=True) as caught, jaxfuse.enable(fallback="numpy"):
            program = jax.jit(lambda x: x * table + table).lower(table)
        is_told = any("constant array twice" in str(each.message) for each in caught)
        print(program.compile()(table)[3], is_told != ("custom_call" in program.as_text()))
    """
    flags = {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1", "JAX_PLATFORMS": "cpu"}
    assert run_python(script, **flags) == "12.0 True"
