"""Teams of many blocks: their results, how often they wait for each other, and that they fit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxfuse
from jaxfuse.codegen.kernel import generate
from jaxfuse.codegen.lowering import thread
from jaxfuse.frontend import backends
from jaxfuse.ir.gpu import H100, Gpu
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.values import Published
from jaxfuse.launch import halos
from jaxfuse.launch.choose import choose_schedules
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.sequence.steps import KernelStep
from jaxfuse.planner.setting import Setting, Target
from loops import grid_programs
from loops.grid_programs import GRADIENTS, PROGRAMS
from loops.loop_checks import assert_all_loops_fuse, assert_same, loop_plans, normal
from loops.team_programs import trained

ALL = PROGRAMS | {f"grad_{name}": program for name, program in GRADIENTS.items()}
QUICK = {"neumann", "frames", "receivers", "cg", "kuramoto", "grad_heat_2d"}


def cases(names, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def planned(function, *args, gpu=H100):
    """The steps of a program, with no code made."""
    jaxpr = jax.make_jaxpr(function)(*args)
    return plan_program(jaxpr, "test", Setting(), Target(gpu)).steps


def loop_kernels(function, *args, gpu=H100):
    kernels = (x.kernel for x in planned(function, *args, gpu=gpu) if isinstance(x, KernelStep))
    return [kernel for kernel in kernels if kernel.plans[0].loops]


def far_arrays(plan):
    near = halos.halos_of(plan).near
    return {x.buffer for x in plan.loads if isinstance(x.after, Published) and x not in near}


@pytest.mark.parametrize("name", cases(ALL, QUICK))
def test_results(backend, launches, with_grid, name):
    function, make, size = ALL[name]
    with_grid()
    assert_all_loops_fuse(launches, function, *make(size))
    assert {plan.scope for plan in loop_plans(launches)} == {Scope.GRID}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heat_1d", "neumann", "receivers", "cg"])
def test_results_without_tiles(backend, launches, with_grid, name):
    function, make, size = ALL[name]
    with_grid(has_tiles=False)
    assert_all_loops_fuse(launches, function, *make(size))
    assert [(x.scope, x.tiles) for x in loop_plans(launches)] == [(Scope.GRID, ())]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(ALL.keys() - {"particle_filter"}))
def test_results_on_the_whole_gpu(launches, name):
    function, make, size = ALL[name]
    args = make({11: 50, 130: 400}.get(size, 5 * size))
    if name in ("grad_n_body", "grad_red_black"):  # XLA is ahead on residual pairs and on gathers
        assert_same(jaxfuse.fuse(function), function, *args)
        assert launches
    else:
        assert_all_loops_fuse(launches, function, *args)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_crosses_the_blocks(backend, launches, with_grid, reverse):
    def function(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.cumsum(x, reverse=reverse) % 1009, x)

    with_grid(blocks=2)
    assert_all_loops_fuse(launches, function, np.arange(3001, dtype=np.int32))
    assert loop_plans(launches)[0].scope is Scope.GRID


def heat_step(u):
    return u + 0.1 * grid_programs.laplacian(u)


def through_a_local_array(u):
    """No refresh reaches what an inner scan has stacked."""

    def step(i, u):
        return lax.scan(lambda x, _: (0.99 * x + 0.01, x), heat_step(u), length=20)[1][i % 20]

    return lax.fori_loop(0, 7, step, u)


def with_a_history(u):
    """One thread fills the history, and must be the one that then stores the probes."""
    step = lambda i, x: (heat_step(x[0]), x[1].at[i].set(x[0][30, 35]))
    return lax.fori_loop(0, 5, step, (u, jnp.zeros(300)))


def with_a_controller(u):
    """All threads read back what one of them has stored."""

    def step(i, state):
        u, history = state
        u = heat_step(u) + history[i] + 0.5 * history[i + 1]
        return u, history.at[i + 1].add(u.mean())

    return lax.fori_loop(0, 7, step, (u, jnp.full(300, 0.01)))


@pytest.mark.parametrize("function", [through_a_local_array, with_a_history, with_a_controller])
def test_arrays_in_memory_beside_a_tile(launches, with_grid, function):
    with_grid(has_tiles=True)
    with emulator.kernels():
        assert_all_loops_fuse(launches, function, normal(38, 41))
    assert loop_plans(launches)[0].tiles


def test_a_result_that_another_thread_writes_is_not_restricted():
    """NVRTC would keep what it has loaded across the barrier, which the emulator cannot show."""
    (kernel,) = jaxfuse.explain(with_a_controller, normal(256, 256)).kernels
    assert "float* y0" in kernel.source or "float* y1" in kernel.source


NEAR = (
    "heat_2d dirichlet neumann pad_constant pad_edge pad_wrap gray_scott cahn_hilliard "
    "fourth_order life upwind fdtd frames probe_row boltzmann obstacle cg"
)


@pytest.mark.parametrize("name", cases(NEAR.split(), {"neumann", "pad_wrap", "probe_row"}))
def test_a_stencil_takes_several_steps_between_barriers(name):
    function, make, _ = ALL[name]
    ((plan,),) = (kernel.plans for kernel in loop_kernels(function, *make(253)))
    assert plan.tiles and not far_arrays(plan)
    assert halos.halos_of(plan).period > 1


def test_a_probe_anywhere_is_stored_by_the_threads_beside_it():
    def probed(u):
        step = lambda u, _: (heat_step(u), (u[100], u[31, 200]))
        return lax.scan(step, u, length=50)[1]

    (kernel,) = loop_kernels(probed, normal(256, 256))
    assert kernel.plans[0].tiles and not far_arrays(kernel.plans[0])


def test_a_total_over_time_is_not_refreshed():
    def averaged(u):
        step = lambda _, x: (heat_step(x[0]), x[1] + x[0])
        return lax.fori_loop(0, 50, step, (u, u))

    ((plan,),) = (kernel.plans for kernel in loop_kernels(averaged, normal(256, 256)))
    ((loop, stale),) = halos.halos_of(plan).stale.items()
    assert 2 * len(stale) == len(loop.carries)


@pytest.mark.slow
def test_ghosts_that_are_kept_a_step_too_long_give_wrong_results(with_grid, monkeypatch):
    """So the period is no longer than it may be, nor shorter, and the emulator would tell."""

    def overdue(plan):
        found = halos.halos_of(plan)
        return dataclasses.replace(found, period=2 * found.period)

    function = lambda u: lax.fori_loop(0, 60, lambda _, u: jnp.roll(u, (1, 1), (0, 1)), u)
    with_grid()
    monkeypatch.setattr(thread, "halos_of", overdue)
    with emulator.emulated(), pytest.raises(AssertionError, match="Not equal"):
        assert_same(jaxfuse.fuse(function), function, normal(40, 48))
    backends._generate.cache_clear()


@pytest.mark.parametrize("gpu", [Gpu(90, 16), Gpu(75, 40), Gpu(80, 108)], ids=["mig", "t4", "a100"])
@pytest.mark.parametrize("name", cases(["heat_2d", "few_fields", "kuramoto"], {"few_fields"}))
def test_each_block_has_a_multiprocessor(gpu, name):
    function, make, _ = ALL[name]
    (kernel,) = loop_kernels(function, *make(60_000 if name == "kuramoto" else 253), gpu=gpu)
    code = generate(kernel, choose_schedules(kernel, gpu))
    assert code.barrier_bytes and code.grid[0] <= gpu.multiprocessors
    assert code.shared_bytes <= gpu.shared_bytes


def test_all_pairs_share_one_loop_and_no_memory():
    (kernel,) = loop_kernels(grid_programs.n_body, *grid_programs.n_body_args(8192))
    assert sum(bool(loop.reduces) for loop in kernel.plans[0].loops) == 1
    assert generate(kernel, choose_schedules(kernel, H100)).scratch_bytes < 8192 * 64


def test_the_gradient_of_all_pairs_computes_them_again():
    gradient = trained(jaxfuse.fuse(grid_programs.n_body), 3)
    args = grid_programs.n_body_args(1024)
    kernels = jaxfuse.explain(gradient, *args).kernels
    assert sum("a grid" in str(kernel.team) for kernel in kernels) == 2
    results = (x for eqn in jax.make_jaxpr(gradient)(*args).eqns for x in eqn.outvars)
    assert max(x.aval.size for x in results) < 1024 * 1024


def test_the_nearest_of_all_pairs_is_not_found_again():
    """A distance that rounded otherwise would no longer equal the least."""

    def attracted(x):
        step = lambda _, x: x + ((x[:, None] - 2 * x) ** 2).sum(-1).min(1, keepdims=True)
        return lax.fori_loop(0, 3, step, x)

    pullback = jax.eval_shape(lambda x: jax.vjp(jaxfuse.fuse(attracted), x)[1], normal(99, 3))
    saved = jax.tree.leaves(pullback)
    assert [x.dtype for x in saved if x.shape == (3, 99, 99)] == [bool]


@pytest.mark.slow
def test_results_of_pairs_that_are_computed_again(backend, launches, with_grid):
    with_grid()
    plain = grid_programs.n_body
    assert_same(trained(jaxfuse.fuse(plain), 3), trained(plain, 3), *grid_programs.n_body_args(150))
    assert [plan.scope for plan in loop_plans(launches)] == [Scope.GRID] * 2


@pytest.mark.parametrize("name", ["heat_2d", "dirichlet"])
def test_a_field_that_outgrows_the_chip_takes_a_kernel_a_step_and_no_copy(name):
    field = jax.ShapeDtypeStruct((8192, 8192), jnp.float32)
    (loop,) = planned(ALL[name][0], field)
    assert loop.node.params["unroll"] == 2
    assert len(jaxfuse.explain(ALL[name][0], field).kernels) == 1


@pytest.mark.usefixtures("no_teams")
def test_results_of_two_steps_an_iteration(backend, launches, monkeypatch):
    monkeypatch.setattr(Gpu, "memory_us", lambda _, nbytes: nbytes / 1e3)
    function, (u,) = grid_programs.heat_dirichlet, grid_programs.plane(70)
    assert planned(function, u)[0].node.params["unroll"] == 2
    assert_same(jaxfuse.fuse(function), function, u)
    assert launches
