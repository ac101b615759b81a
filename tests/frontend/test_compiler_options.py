"""The option that a program with kernels suggests to XLA."""

import jax
import jax.numpy as jnp
import pytest
from jax._src import compiler
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxfuse
from common import array, needs_nvrtc
from jaxfuse import compat

pytestmark = pytest.mark.jax_facing

OPTION = "xla_gpu_graph_min_graph_size"

suggesting_p = Primitive("suggesting")
suggesting_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(suggesting_p, lambda ctx, x: compat.suggest_option(ctx, OPTION, 2) or [x])


@pytest.mark.parametrize(
    ("function", "given", "flags", "expected"),
    [
        (suggesting_p.bind, None, "", 2),
        (suggesting_p.bind, {OPTION: 7}, "", 7),
        (suggesting_p.bind, None, f"--{OPTION}=5", None),
        (jnp.negative, None, "", None),
    ],
)
def test_it_reaches_only_its_program_and_yields_to_the_user(
    function, given, flags, expected, monkeypatch
):
    jax.devices()  # which reads XLA_FLAGS
    seen, original = [], compiler.backend_compile_and_load

    def spy(*args):
        (options,) = (arg for arg in args if hasattr(arg, "env_option_overrides"))
        seen.append(dict(options.env_option_overrides).get(OPTION))
        return original(*args)

    monkeypatch.setattr(compiler, "backend_compile_and_load", spy)
    monkeypatch.setenv("XLA_FLAGS", flags)
    jax.jit(lambda x: function(x)).lower(array(3)).compile(given)
    assert seen == [expected]


@needs_nvrtc
def test_only_a_program_with_kernels_asks_for_short_graphs(monkeypatch):
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "90")

    def text(function):
        traced = jax.jit(jaxfuse.fuse(function)).trace(array(8, 8))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert OPTION in text(lambda x: x + 1) and OPTION not in text(lambda x: x @ x)
