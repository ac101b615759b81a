"""`shard_map`, and the contexts in which a fused call is left to XLA."""

import logging

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from sharding.meshes import collectives, compare, make_mesh, normal, place, shapes

pytestmark = pytest.mark.jax_facing


def layer(x, b):
    y = jnp.tanh(x + b)
    return y - lax.pmean(y.mean(0), "x")


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("fuse_is", ["inside", "outside"])
def test_values_and_gradients(kernels, mesh, check_vma, fuse_is):
    specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
    mapped = lambda f: jax.shard_map(f, check_vma=check_vma, **specs)
    graded = lambda f: lambda x, b: (f(x, b), jax.vjp(f, x, b)[1](x))
    args = place(mesh, normal(16, 8), "x"), place(mesh, normal(8))
    if fuse_is == "inside":
        compare(layer, *args, around=lambda f: graded(mapped(f)))
    else:
        compare(mapped(layer), *args, around=graded)
    assert ((4, 8), (8,)) in shapes(kernels)
    assert not any(16 in shape for operands in shapes(kernels) for shape in operands)


def test_partly_manual_is_left_to_xla_with_a_reason(kernels, caplog):
    mesh = make_mesh("Auto", x=2, y=2)
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    mapped = lambda f: jax.shard_map(f, mesh=mesh, axis_names={"x"}, **specs)
    with caplog.at_level(logging.INFO, "jaxfuse.sharding"):
        compiled = compare(
            lambda x: jnp.sin(x) * x, place(mesh, normal(8, 8), "x", "y"), around=mapped
        )
    assert "only some axes of the mesh are manual" in caplog.text
    assert not kernels.received and not collectives(compiled)
