"""The benchmark's kernels, planned for each kind of GPU, compile for it and keep to its limits."""

import pytest

import jaxfuse
from benchmarks import workloads
from common import needs_nvrtc, slow
from jaxfuse import runtime
from jaxfuse.codegen.kernel import generate
from jaxfuse.ir.gpu import H100, Gpu
from jaxfuse.report import kernels
from jaxfuse.runtime import limits

pytestmark = needs_nvrtc

OTHERS = {"t4": Gpu(75, 40), "a100": Gpu(80, 108), "l4": Gpu(89, 58), "b200": Gpu(100, 148)}
PROGRAMS = [*workloads.WORKLOADS, *workloads.VARIETY, *workloads.PROGRAMS, *workloads.FIELDS]
PROGRAMS += workloads.STRESS
SAMPLE = ["quantize_fp8", "bias_gelu", "gray_scott_256"]


def check_kernels(workload, gpu, monkeypatch):
    """Returns how many there are."""
    for module in workload.needs:
        pytest.importorskip(module)
    generated = {}

    def generate_and_keep(kernel, schedules):
        generated[code := generate(kernel, schedules)] = kernel
        return code

    monkeypatch.setattr(kernels, "generate", generate_and_keep)
    monkeypatch.setattr(runtime, "target", lambda: gpu)
    fused = jaxfuse.fuse(workload.fn, donate_argnums=workload.donate)
    jaxfuse.explain(workload.outer(fused), *workload.shapes())
    for (code, kernel), binary in zip(
        generated.items(), runtime.compile_all([*generated], gpu.arch)
    ):
        results = len(kernel.outputs) + bool(code.scratch_bytes)
        limits.check_call(code, binary, len(kernel.inputs), results)
        assert binary.cubin.startswith(b"\x7fELF") and code.cluster <= gpu.largest_cluster
        if code.is_cooperative:
            assert code.grid[0] * code.block[0] <= gpu.multiprocessors * gpu.resident_threads
    return len(generated)


@pytest.mark.parametrize("gpu", OTHERS)
def test_a_sample_compiles(gpu, monkeypatch):
    assert all(check_kernels(each, OTHERS[gpu], monkeypatch) for each in workloads.select(SAMPLE))


def test_the_tuned_workloads_compile_for_an_h100(monkeypatch):
    tuned = [each for each in workloads.WORKLOADS if each.name != "adamw_580_leaves"]
    assert all(check_kernels(each, H100, monkeypatch) for each in tuned)


@pytest.mark.parametrize("gpu", [slow(name) for name in OTHERS])
@pytest.mark.parametrize("name", [*(each.name for each in PROGRAMS), *workloads.MODEL_NAMES])
def test_every_program_compiles(name, gpu, monkeypatch):
    (workload,) = workloads.select([name])
    check_kernels(workload, OTHERS[gpu], monkeypatch)
