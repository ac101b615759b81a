"""Donation: real when called eagerly, and a marker in the jaxpr under a trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir

import jaxfuse
from jaxfuse import compat
from jaxfuse.frontend.jaxprs import donated_inputs

pytestmark = pytest.mark.jax_facing

X = np.arange(4, dtype=np.float32)


def marks(jaxpr):
    """The donated inputs of each fused call, wherever it is."""
    found = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "fuse":
            found.append(donated_inputs(eqn.params["call_jaxpr"]))
        else:
            found += [mark for body in jaxprs_in_params(eqn.params) for mark in marks(body)]
    return found


@pytest.mark.parametrize("option", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
def test_an_eager_call_donates(option):
    fused = jaxfuse.fuse(lambda x, state: {"a": state["a"] + x}, **option)
    x, state = jnp.asarray(X), {"a": jnp.zeros(4)}
    for call in [lambda s: fused(x, s)] * 2 + [lambda s: fused(state=s, x=x)] * 2:
        old, state = state, call(state)
        assert old["a"].is_deleted() and not x.is_deleted()
    np.testing.assert_array_equal(state["a"], 4 * X)
    with pytest.raises((RuntimeError, ValueError), match=r"deleted"):
        fused(x, old)


def test_a_function_compiled_ahead_of_time_donates():
    x = jnp.asarray(X) + 1
    fused = jaxfuse.fuse(lambda x: x * 2, donate_argnums=0, fallback="xla")
    result = fused.lower(x).compile()(x)
    np.testing.assert_array_equal(result, 2 * X + 2)
    assert x.is_deleted()


def test_a_deleted_array_that_is_never_read_is_not_blamed():
    unread = jnp.ones(3)
    unread.delete()
    with pytest.raises(TypeError, match="incompatible shapes"):
        jaxfuse.fuse(lambda unread, x: x + jnp.ones(5))(unread, X)


def test_a_donated_array_used_again_is_named():
    x = jnp.asarray(X) + 1
    jaxfuse.fuse(lambda x: x * 2, donate_argnums=0)(x)
    with pytest.raises(RuntimeError, match=r"Argument tree\[0\] .* donated"):
        jaxfuse.fuse(lambda tree: tree[0] * 2)([x])


def test_the_marker_follows_its_input():
    offset = np.arange(4, dtype=np.float32)
    fused = jaxfuse.fuse(lambda x, y: x + y + offset, donate_argnums=1)
    assert marks(jax.make_jaxpr(fused)(X, X)) == [{2}]  # the constant comes first
    assert marks(jax.make_jaxpr(jax.vmap(fused))(X[None], X[None])) == [{2}]
    assert marks(jax.make_jaxpr(lambda *a: jax.jvp(fused, a, a))(X, X)) == [{2}]


def test_residuals_and_cotangents_are_not_marked():
    fused = jaxfuse.fuse(lambda x, y: (jnp.sin(x) + y).sum(), donate_argnums=(0, 1))
    assert marks(jax.make_jaxpr(jax.grad(fused, (0, 1)))(X, X)) == [{1}, set()]
    checkpointed = marks(jax.make_jaxpr(jax.grad(jax.checkpoint(fused), (0, 1)))(X, X))
    assert checkpointed and not any(checkpointed)


def test_lowering_sees_what_the_enclosing_jit_donates():
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda *avals: avals[0])

    def lower(ctx, *args):
        seen.append(list(compat.donated_operands(args)))
        return args[:1]

    mlir.register_lowering(probe, lower, cacheable=False)
    jax.jit(lambda x, y: (x[0], probe.bind(x, y * 2, y)), donate_argnums=1).lower(X, X)
    in_loop = lambda x: jax.lax.while_loop(jnp.any, probe.bind, x)
    jax.jit(in_loop, donate_argnums=0).lower(X)
    assert seen == [[2], []]
