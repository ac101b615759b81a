"""The benchmark's workloads: right at a small size, and planned as intended at full size."""

import functools

import jax
import numpy as np
import pytest

import jaxfuse
from benchmarks import checks
from benchmarks.workloads import TARGETS, WORKLOADS
from common import slow
from jaxfuse.comparison import AS_WRITTEN

BY_NAME = {workload.name: workload for workload in WORKLOADS}
# What the harness itself puts around a fused function: a barrier, a mean, or fifty steps.
HAS_OUTER_WORK = {w.name for w in WORKLOADS if w.outer not in (jax.vmap, WORKLOADS[0].outer)}


def fused(workload):
    return jaxfuse.fuse(lambda *args: workload.fn(*args), donate_argnums=workload.donate)


@functools.cache
def report_of(name):
    workload = BY_NAME[name]
    return jaxfuse.explain(workload.outer(fused(workload)), *jax.eval_shape(workload.args))


@functools.cache
def small_case(name):
    workload = BY_NAME[name]
    with jax.default_device(jax.devices("cpu")[0]):
        args = workload.args(small=True)
        referee = jax.jit(workload.outer(workload.fn), compiler_options=AS_WRITTEN)
        return args, jax.device_get(referee(*args))


@pytest.mark.parametrize("backend", ["kernels", slow("numpy")], indirect=True)
@pytest.mark.parametrize(  # The two trees differ only in their sizes.
    "name", [slow("adamw_gpt2"), *(name for name in BY_NAME if not name.startswith("adamw"))]
)
def test_matches_jax(name, backend, launches):
    workload, (args, expected) = BY_NAME[name], small_case(name)
    device = jax.devices("cpu" if backend == "numpy" else None)[0]
    results = jax.jit(workload.outer(fused(workload)))(*jax.device_put(args, device))
    for got, want in zip(*map(jax.tree.leaves, (jax.device_get(results), expected)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if np.issubdtype(want.dtype, np.integer):
            assert np.mean(got != want) <= checks.UNEQUAL_INTEGERS.get(name, 0)
        else:
            error = np.linalg.norm((got.astype(complex) - want.astype(complex)).ravel())
            tolerance = checks.TOLERANCES[jax.numpy.finfo(want.dtype).bits]
            assert error <= tolerance * np.linalg.norm(want.astype(complex).ravel())
    assert launches


@pytest.mark.parametrize("name", BY_NAME)
def test_takes_few_kernels_and_leaves_nothing(name):
    report = report_of(name)
    assert 0 < len(report.kernels) <= TARGETS[name]["max_kernels"]
    left = [entry for entry in report.left_to_xla if "outside" not in entry.reason]
    assert not left
    assert name in HAS_OUTER_WORK or not report.left_to_xla


@pytest.mark.parametrize(
    ("name", "width"),
    [("bias_gelu", 8), ("bias_gelu_odd", 8), ("bit_mix_u8", 16), ("hash32", 4), ("rope", 8)],
)
def test_accesses_stay_sixteen_bytes_wide(name, width):
    (kernel,) = report_of(name).kernels
    assert (kernel.launch.vector_width, kernel.launch.index_bits) == (width, 32)
    assert f"jf::load<{width}>" in kernel.source
    assert "jf::store(" in kernel.source


def test_leaves_of_a_tree_share_their_code():
    *_, update = report_of("adamw_gpt2").kernels
    assert update.source.count("JF_INLINE void part") == 1
    assert len(update.in_place) == 3 * 148
