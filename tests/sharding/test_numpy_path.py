"""The NumPy path on several devices."""

import logging

import jax
import jax.numpy as jnp
import pytest

from sharding.meshes import compare, make_mesh, normal, place

pytestmark = pytest.mark.jax_facing


def f(x):
    return jax.nn.softmax(x + jnp.arange(len(x))[:, None] * x)


def test_explicit_and_manual_axes_run_the_plans(launches):
    mesh = make_mesh("Explicit")
    mapped = lambda f: jax.shard_map(f, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        compare(f, place(mesh, normal(16, 8), "x"))
        compare(f, place(mesh, normal(16, 8), "x"), around=mapped)
    assert [kernel.outputs[0].shape for kernel in launches] == [(4, 8)] * 2


def test_auto_axes_are_left_to_xla_with_a_reason(launches, caplog):
    with caplog.at_level(logging.INFO, "jaxfuse.sharding"):
        compare(f, place(make_mesh("Auto"), normal(16, 8), "x"))
    assert "the NumPy path cannot follow" in caplog.text
    assert not launches
