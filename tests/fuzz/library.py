"""What programs call as `library`: primitives of our own, a callback, and Equinox's loops."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any, while_loop  # noqa: F401
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def lowered_through(function, name="ours", **on_platforms):
    """Binds a new primitive that lowers through `function`, which returns a list of arrays."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(function)

    @primitive.def_abstract_eval
    def _(*avals, **params):
        results = jax.eval_shape(lambda *args: function(*args, **params), *avals)
        return [jax.core.ShapedArray(y.shape, y.dtype) for y in results]

    mlir.register_lowering(primitive, mlir.lower_fun(function))
    for platform, special in on_platforms.items():
        mlir.register_lowering(primitive, mlir.lower_fun(special), platform=platform)
    return primitive.bind


def _halvings(x):
    """The lanes that are done go on, so a thread may not leave alone."""
    return [lax.while_loop(lambda x: jnp.any(jnp.abs(x) > 2), lambda x: (x - x % 2) // 2, x)]


def _weighted(x):
    return [x * (np.arange(x.size) % 3 - 1).reshape(x.shape).astype(x.dtype)]


shifted = lowered_through(lambda x, *, by: [x + by], "sub")  # named as one of JAX's
extremes = lowered_through(lambda x, y: [jnp.minimum(x, y), jnp.maximum(x, y)])
unchanged = lowered_through(lambda x: [x])
largest = lowered_through(lambda x: [jnp.max(x)])
nested = lowered_through(lambda x: extremes(*shifted(x, by=1), -x))
ascending = lowered_through(lambda x: [jnp.sort(x, None).reshape(x.shape)])
halvings = lowered_through(_halvings)
weighted = lowered_through(_weighted)


def cast_to_real(z):
    """As the transpose of a cast to complex does."""
    with warnings.catch_warnings(action="ignore"):
        return lax.convert_element_type(z, np.float32)


def on_host(x):
    """Changes every element, so that no lane can do without it."""
    negated = lambda x: np.asarray(1 - np.asarray(x), x.dtype)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(negated, shape, x, vmap_method="expand_dims")
