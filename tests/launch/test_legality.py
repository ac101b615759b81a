"""Schedules at sizes too large to run: `generate` checks each, so planning them is the test."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import jaxfuse
from common import array
from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.codegen.kernel import generate
from jaxfuse.ir.code_size import least_code_size
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.gpu import H100, LARGEST_GRID, Gpu
from jaxfuse.launch.budget import kernel_size
from jaxfuse.launch.choose import choose_schedules
from jaxfuse.launch.legality import check_schedules
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.setting import Setting, Target
from launch import large_programs

GPUS = [Gpu(80, 108), Gpu(90, 4)]


def kernels_of(function, *arguments):
    program = plan_program(jax.make_jaxpr(function)(*arguments), "f", Setting(), Target())
    return [step.kernel for step in program.steps if hasattr(step, "kernel")]


@pytest.fixture(scope="module")
def kernels():
    with jax.enable_x64(True):
        programs = map(large_programs.program, range(100))
        return [k for function, arguments in programs for k in kernels_of(function, *arguments)]


def test_large_programs_get_legal_schedules(kernels):
    for kernel, gpu in itertools.product(kernels, GPUS):
        check_schedules(kernel, choose_schedules(kernel, gpu))
    codes = [generate(kernel, choose_schedules(kernel, H100)) for kernel in kernels]
    assert any(code.cluster > 1 for code in codes)
    assert any("jf::i64 block" in code.source for code in codes)
    assert any(s.lanes.outer for kernel in kernels for s in choose_schedules(kernel, H100))
    assert any(len(kernel.plans) > 1 for kernel in kernels)
    assert any(plan.loops for kernel in kernels for plan in kernel.plans)


@pytest.mark.parametrize("budget", [0, 100, 300])
def test_schedules_shrink_legally_to_the_size_that_the_planner_counts_on(kernels, budget):
    gpu = replace(H100, tuning=replace(H100.tuning, code_budget=budget))
    for kernel in kernels:
        schedules = choose_schedules(kernel, gpu)
        check_schedules(kernel, schedules)
        if not any(plan.loops or plan.size > LARGEST_GRID for plan in kernel.plans):
            least = sum(least_code_size(plan, gpu) for plan in kernel.plans)
            assert kernel_size(kernel.plans, schedules) <= max(budget, least)


def test_more_rows_than_a_grid_has_blocks():
    def function(x):
        return (x[:, None] * jnp.arange(1031, dtype=x.dtype)).sum(-1)

    (kernel,) = jaxfuse.explain(function, array(1 << 32)).kernels
    assert kernel.launch.grid <= LARGEST_GRID


@pytest.mark.parametrize(("size", "bits"), [(1 << 30, 32), ((1 << 31) - (1 << 20), 64)])
def test_a_loop_over_chunks_can_count_past_the_end(size, bits):
    parts, _ = jaxfuse.explain(lambda x, y: (x.sum(), y + 1), array(size), array(100)).kernels
    assert parts.launch.index_bits == bits


def test_many_column_sums_fit_shared_memory():
    if problem := runtime.missing():
        pytest.skip(problem)
    report = jaxfuse.explain(lambda x: [(x * n).sum(0) for n in range(2, 16)], array(32, 4096))
    (kernel,) = report.kernels
    assert kernel.source.count("jf::across_threads<32, 8, 256>") * 256 * 4 > 48 << 10
    code = DeviceCode(kernel.name, kernel.source, included(kernel.source), (1, 1, 1), (1, 1, 1))
    (binary,) = runtime.compile_all([code], 90)
    assert binary.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("spread", "change", "fault"),
    [
        ("row", {"threads": 48}, "cannot combine their totals"),
        ("row", {"threads": 2048}, "a block has 2048 threads"),
        ("row", {"blocks": 2}, "not one cluster"),
        ("row", {"unroll": 1000}, "a thread has 4000 points"),
        ("lanes", {"blocks": 1}, "some lanes have no block"),
        ("lanes", {"blocks": 1 << 31}, "a grid holds"),
    ],
)
def test_a_contradiction_is_an_error(spread, change, fault):
    (kernel,) = kernels_of(lambda x: x - x.sum(-1, keepdims=True), array(64, 4096))
    (schedule,) = choose_schedules(kernel, H100)
    broken = replace(schedule, **{spread: replace(getattr(schedule, spread), **change)})
    with pytest.raises(jaxfuse.JaxfuseError, match=f"{kernel.name} .*{fault}"):
        generate(kernel, [broken])
