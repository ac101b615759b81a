"""Settings of the caller, which hold while jaxfuse traces and lowers and must change no result."""

import contextlib
from functools import partial

import jax
import numpy as np

PRINTING = {
    "legacy printing": partial(np.printoptions, legacy="1.13"),
    "short printing": partial(np.printoptions, precision=1, threshold=2, edgeitems=1),
}
SETTINGS = {
    "no rank promotion": partial(jax.numpy_rank_promotion, "raise"),
    "strict dtypes": partial(jax.numpy_dtype_promotion, "strict"),
    "bfloat16 products": partial(jax.default_matmul_precision, "BF16_BF16_F32"),
    **PRINTING,
}


def choose(rng, required, layers):
    chosen = [name for name in SETTINGS if rng.random() < 0.12 or name in required]
    # JAX's own transformations give the ambient precision to a product that has none.
    return tuple(name for name in chosen if name != "bfloat16 products" or layers == ["fuse"])


@contextlib.contextmanager
def applied(names):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(SETTINGS[name]())
        yield


def shielded(function):
    """`function` under JAX's defaults, so that it means the same under any ambient settings."""

    def program(*args):
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision(None),
        ):
            return function(*args)

    return program
