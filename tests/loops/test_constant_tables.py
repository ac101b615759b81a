"""Small constants that a loop reads are part of its code.

They are those of an inner `jit`, as in a library: a fused function's own become its operands.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfuse
from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode
from loops.loop_checks import LANES, STEPS, assert_fuses, assert_same, normal

X = normal(LANES)


def by_step(table):
    return jax.jit(lambda x: lax.scan(lambda h, c: (jnp.sin(h) + c, None), x, table)[0])


def by_data(table):
    def step(_, h):
        return jnp.sin(h) + jnp.asarray(table)[(h > 0) * 3 + (h > 1)]

    return jax.jit(lambda x: lax.fori_loop(0, STEPS, step, x))


def by_lane(table):
    return jax.jit(lambda x: lax.fori_loop(0, STEPS, lambda _, h: jnp.sin(h) + table, x))


def by_constants(table):
    step = lambda _, h: jnp.tanh(h[:, None] * jnp.pad(table, 1)).sum(1)
    return jax.jit(lambda x: lax.fori_loop(0, 3, step, x))


def called(function):
    return lambda x: function(x)


def kernel_of(function, *args):
    (kernel,) = jaxfuse.explain(called(function), *args).kernels
    return kernel


@pytest.mark.parametrize(
    ("read", "table", "space"),
    [
        (by_step, normal(STEPS), "__constant__"),
        (by_step, normal(STEPS) > 0, "__constant__"),
        (by_data, normal(5), "__device__"),
        (by_data, np.arange(-2, 3, dtype=np.int8), "__device__"),
        (by_lane, normal(LANES, seed=1), "__device__"),
    ],
)
def test_a_table_is_no_operand(read, table, space, backend, launches):
    assert_fuses(launches, called(read(table)), X)
    assert len(launches[0].inputs) == 1
    assert f"static {space} const" in kernel_of(read(table), X).source


def test_a_constant_index_gives_a_literal():
    kernel = kernel_of(by_constants(np.float32([0.25, 1.75])), normal(1 << 16))
    assert "1.75f" in kernel.source
    assert "in1" not in kernel.plan
    assert "table0" not in kernel.plan


@pytest.mark.parametrize(
    "table",
    [normal(257), np.float32([1, -np.inf, 2]), normal(STEPS).astype(np.float16)],
    ids=["long", "infinite", "narrow"],
)
def test_other_constants_stay_operands(table):
    assert "in1" in kernel_of(by_step(table), X).plan


def test_tables_that_differ_get_a_kernel_each(backend):
    for seed in range(2):
        function = called(by_step(normal(STEPS, seed=seed)))
        assert_same(jaxfuse.fuse(function), function, X)


def test_each_shard_reads_its_own_part_of_a_table(backend, launches):
    devices = jax.devices(None if backend == "kernels" else "cpu")
    mesh, function = Mesh(devices, ("lanes",)), called(by_lane(normal(LANES, seed=1)))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("lanes")))
    np.testing.assert_allclose(jax.jit(jaxfuse.fuse(function))(x), function(X), atol=1e-4)
    assert all(plan.tables for kernel in launches for plan in kernel.plans)


@pytest.mark.parametrize("read", [by_step, by_data])
def test_nvrtc_takes_a_table(read):
    if problem := runtime.missing():
        pytest.skip(problem)
    kernel = kernel_of(read(normal(STEPS)), X)
    code = DeviceCode(kernel.name, kernel.source, included(kernel.source), (1, 1, 1), (1, 1, 1))
    assert runtime.compile_all([code], 90)
