"""What tests of several parts share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfuse.runtime import requirements

needs_nvrtc = pytest.mark.skipif(requirements.compiler() is not None, reason="needs NVRTC")


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def assert_trees_close(got, want, *, rtol, atol):
    """A Python number in `want` stands for any dtype."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype) == (np.shape(b), getattr(b, "dtype", a.dtype))
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_allclose(a, b, rtol, atol)


def import_nnx():
    """Skips where Flax is installed, but reaches for a private name that this JAX has dropped."""
    try:
        from flax import nnx
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        pytest.skip(f"flax.nnx does not yet support jax {jax.__version__}", allow_module_level=True)
    return nnx


def run_python(script, *arguments, **environment):
    """What the script prints in a new process."""
    root = Path(__file__).parents[1]
    path = os.pathsep.join([str(root), str(root / "tests"), os.environ.get("PYTHONPATH", "")])
    return subprocess.check_output(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        text=True,
    ).strip()


def slow(*values, **options):
    """A case of a parametrized test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
