"""Each kind of schedule, at the smallest size that gets it.

Without a GPU they run in the emulator under ASan and UBSan. On one, this is the file to run under
compute-sanitizer.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxfuse
from common import array
from jaxfuse.launch import choose
from jaxfuse.launch.budget import within_budget


def centre(x):
    return x - x.max(-1, keepdims=True) + x.sum(-1, keepdims=True)


def with_column_sums(x, y):
    centred = x - x.sum(-1, keepdims=True)
    return centred, (centred * y).max(0), y.sum(0)


def running(xs):
    return lax.scan(lambda total, x: (jnp.maximum(total, 0) + x,) * 2, xs[0], xs)


def summing_state(xs, weights):
    def step(state, x):
        state = jnp.maximum(state - 1, x[:, None] * weights)
        return state, state.sum(-1)

    return lax.scan(step, jnp.zeros((xs.shape[1], len(weights))), xs)[1]


def stencil(x):
    padded = jnp.pad(x, 1)
    return padded[2:, 1:-1] + padded[1:-1, :-2] - padded[1:-1, 2:]


def records(count):
    return lambda v: jnp.stack([v[:, k % 3] * k + v[:, 0] for k in range(count)], -1)


def wide_records(v):
    return records(11)(lax.complex(v, -v)), v.sum(), records(9)(v)


def costly_pieces(*xs):
    return jnp.concatenate([jnp.fmod(x, 3.0) * k for k, x in enumerate(xs)] + [xs[0]], -1)


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def nearest(a, b):
    return distances(a, b).min(1)


def hashed(x, factors):
    return (x[..., None] * factors).min(1)


def window_spread(x):
    window = jnp.stack([x[k : k + 20] for k in range(6)])
    return (window - window.max(0)).sum(0)


def window_peaks(x):
    return jnp.stack([x[i : i + 20, j : j + 9] for i in range(3) for j in range(3)]).max(0)


def shifted_errors(x):
    return (jnp.stack([x[:, k : k + 40] * k for k in range(10)]) - x[:, :40]).sum(2)


def looked_up(codes, table):
    return table[codes.astype(jnp.int32)].sum(1)


def symmetric_halves(x):
    half = lax.optimization_barrier(x.astype(jnp.bfloat16))
    return half + half.T


def masked_count(x, column):
    mask, wanted = lax.optimization_barrier((x > 0, column > 0))
    return (mask & wanted).sum()


def counts(x):
    return (jnp.fmod(x, 3.0)[:, None] < jnp.arange(-32.0, 32.0)).sum(0)


# name: (function, shapes, what the description of some kernel's schedule holds)
CASES = {
    "odd flat": (lambda x, b: x * 2 + b, [(7, 67), (67,)], "7 x 67 over 1 x 256 threads, 1 x 4"),
    "odd long rows": (lambda x, r: x * r + 1, [(3, 4101), (3, 1)], "row 4101 over 5 x 256"),
    "stencil": (stencil, [(9, 12)], "lanes 9 x 12"),
    "tiles": (lambda x, y: x + y.T, [(68, 72), (72, 68)], "row 72 over 5 x 8 threads, 1 x 2"),
    "odd tiles": (lambda x, y: x + y.T, [(67, 35), (35, 67)], "4 x 1 points"),
    "tiles of bytes": (lambda x: x.astype(jnp.int8).T, [(68, 72)], "1 x 4 points; row 68"),
    "tiles of a divided index": (lambda x: (x * 2).repeat(2, 1).T, [(40, 36)], "row 40 over"),
    "whole records": (lambda x, r: x * jnp.fmod(r, 3.0), [(301, 3), (301, 1)], "1 x 3 points"),
    "a mask with odd rows": (lambda x: x[:, None] < x, [(67,)], "67 x 67 over 5 x 256 threads"),
    "short records": (records(3), [(300, 3)], "300 over 1 x 256 threads, 1 x 2 points"),
    "staged records": (records(9), [(600, 3)], "staged stores"),
    "records staged in rounds": (wide_records, [(515, 3)], "staged stores"),
    "branches": (costly_pieces, [(1500,), (37,), (2100,)], "branches"),
    "branches in rows": (costly_pieces, [(9, 70), (9, 3), (9, 32)], "branches"),
    "strips": (distances, [(70, 6), (45, 6)], "8 x 1 points; row 45 over 1 x 64 threads"),
    "a narrow transpose": (lambda x: (x * 2).T, [(5, 301)], "lanes 301 x 5 over"),
    "channels apart": (lambda x: (x * 2).T, [(300, 3)], "1 x 3 points; row 300 over"),
    "tiles with odd rows": (lambda x: (x * 2).T, [(49, 20)], "row 49 over 1 x 32 threads"),
    "tiles of cells": (lambda x: (x * 2).swapaxes(0, 1), [(35, 37, 3)], "row 35 x 3 over"),
    "rolls": (lambda x: jnp.roll(x, (1, -3), (0, 1)) - x, [(9, 24)], "lanes 9 x 24"),
    "rows side by side": (centre, [(50, 3)], "row 3 over 1 x 1 threads"),
    "rows within a warp": (centre, [(11, 24)], "row 24 over 1 x 4 threads"),
    "a block for each row": (centre, [(3, 1536)], "row 1536 over 1 x 256 threads"),
    "realigned rows": (centre, [(5, 1031)], "row 1031 over 1 x 288 threads, 1 x 4"),
    "a cluster for each row": (centre, [(2, 20001)], "row 20001 over 5 x 1024 threads"),
    "a split row": (centre, [(1, 40001)], "row 40001 over 5 x 512 threads"),
    "columns": (lambda x: (x * 2).max(0), [(40, 48)], "row 40 over 1 x 32 threads"),
    "held columns": (lambda x: x - x.max(1, keepdims=True), [(3, 70, 1500)], "5 x 1 points;"),
    "scattered pairs": (nearest, [(70, 6), (45, 6)], "over 18 x 4"),
    "pairs of records": (nearest, [(4301, 3), (21, 3)], "threads, 2 x 1 points; row 21"),
    "pairs with many lanes": (hashed, [(2200, 33), (64,)], "1 x 4 points; row 33 over 1 x"),
    "pieces": (window_spread, [(25, 12)], "row 6 over 1 x 1 threads, 1 x 6 points"),
    "windows": (window_peaks, [(22, 11)], "row 9 over 1 x 1 threads, 1 x 9 points"),
    "pieces that are stored": (lambda *xs: centre(jnp.stack(xs, -1)), [(301,)] * 5, "1 x 5 points"),
    "pieces in the lanes": (shifted_errors, [(9, 50)], "branches"),
    "gathered terms": (looked_up, [(270_400, 5), (9,)], "row 5 over 1 x 1 threads, 5 x 1"),
    "pairs of odd rows": (lambda x: (x[:, None] * x).sum(2), [(5, 1031)], "512 threads, 3 x 1"),
    "a split sum of odd rows": (masked_count, [(301, 67), (67,)], "row 301 x 67 over 3 x 512"),
    "halves both ways": (symmetric_halves, [(68, 68)], "row 68 over 2 x 16 threads, 1 x 4"),
    "lanes that share work": (counts, [(40000,)], "lanes 64 over 2 x 4 threads, 1 x 8 points"),
    "split columns": (lambda x: (x * 2).sum(0), [(1030, 256)], "row 1030 over 128 x"),
    "short runs": (lambda x: (x * 2).sum((0, 2)), [(50, 20, 6)], "row 50 x 6 over"),
    "short lanes": (lambda x: (x * 2).sum(1), [(5, 300, 3)], "1 x 3 points"),
    "rows and columns": (with_column_sums, [(1030, 256)] * 2, "lanes 1030 over 128 x 4 threads"),
    "steps ahead": (running, [(150, 40)], "64 steps unrolled"),
    "steps along memory": (jax.vmap(running), [(9, 268)], "over 2 x 8 threads"),
    "state over threads": (summing_state, [(21, 5), (16,)], "row 16 over 1 x 16 threads"),
    "shared launch": (
        lambda *xs: [x * 2 + 1 for x in xs] + [xs[0].sum()],
        [(1030,), (2052,), (4100,), (3, 5)],
        "lanes 2052",
    ),
}


# One for each way in which a schedule can shrink.
SHRINKING = [
    *("odd flat", "odd long rows", "tiles", "tiles of cells", "strips", "shared launch"),
    *("rows side by side", "rows within a warp", "realigned rows", "a cluster for each row"),
    *("a split row", "held columns", "short runs", "rows and columns"),
    *("pieces", "pairs of records", "whole records"),
]


def checked_schedules(name):
    """Runs a case against `jax.jit`, and describes the schedules that it had."""
    function, shapes, _ = CASES[name]
    rng = np.random.default_rng(0)
    # Small whole numbers, so that sums are exact in any order.
    args = [rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*args)
    with emulator.kernels(sanitize=True):
        results = jaxfuse.fuse(lambda *xs: function(*xs))(*args)
        jax.tree.map(np.testing.assert_array_equal, results, expected)
    return [kernel.launch.schedule for kernel in jaxfuse.explain(function, *args).kernels]


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize("name", CASES)
def test_schedule_is_right(name, launches):
    schedules, (*_, described) = checked_schedules(name), CASES[name]
    assert any(described in schedule for schedule in schedules), schedules
    assert launches


@pytest.mark.parametrize("name", SHRINKING)
def test_schedule_is_right_with_the_least_code(name, monkeypatch):
    changed = []

    def without_budget(plans, fastest, gpu, shares_launch):
        gpu = replace(gpu, tuning=replace(gpu.tuning, code_budget=0))
        schedules = within_budget(plans, fastest, gpu, shares_launch)
        changed.append(schedules != fastest)
        return schedules

    monkeypatch.setattr(choose, "within_budget", without_budget)
    checked_schedules(name)
    assert any(changed)


def test_index_width_follows_the_largest_offset():
    def bits(function, *shape):
        (kernel,) = jaxfuse.explain(function, jax.ShapeDtypeStruct(shape, np.int8)).kernels
        return kernel.launch.index_bits

    assert bits(lambda x: x + 1, 1 << 29) == 32
    assert bits(lambda x: x + 1, 65539, 32771) == 64
    assert bits(lambda x: x[:, -1] + 1, 65539, 32771) == 64


@jax.vmap
def knapsack(weights):
    room = jnp.arange(101)

    def take(best, weight):
        return jnp.where(room >= weight, jnp.maximum(best, best[room - weight] + 1), best), None

    return lax.scan(take, jnp.zeros(len(room)), weights)[0][-1]


@pytest.mark.parametrize(("lanes", "threads"), [(500, 8), (20_000, 32)])
@pytest.mark.usefixtures("no_teams")
def test_warps_are_narrow_only_while_their_local_arrays_stay_cached(lanes, threads):
    (kernel,) = jaxfuse.explain(knapsack, jax.ShapeDtypeStruct((lanes, 40), np.int32)).kernels
    assert kernel.launch.block == threads


def test_a_second_sweep_starts_where_the_first_has_ended():
    kernels = jaxfuse.explain(lambda x: x - x.mean(0), array(16384, 4096)).kernels
    assert ["backward" in kernel.launch.schedule for kernel in kernels] == [False, False, True]


@pytest.mark.parametrize(
    ("function", "shape", "starts_early"),
    [
        (jnp.tanh, (8, 128), True),
        (jnp.tanh, (4096, 4096), True),
        (lambda x: jnp.cumsum(x, 1), (16, 2048, 256), False),
    ],
)
def test_few_blocks_with_much_to_do_wait_until_the_gpu_is_empty(function, shape, starts_early):
    (kernel,) = jaxfuse.explain(function, array(*shape)).kernels
    assert ("wait_for_predecessors" in kernel.source) == starts_early


def test_padding_divides_by_one(backend, launches):
    """A zero would send every warp of a short row down the slow path."""
    x, y = np.full((40, 73), 6, np.float32), np.full(73, 2, np.float32)
    function = lambda x, y: (x / y).sum(1)
    np.testing.assert_array_equal(jaxfuse.fuse(function)(x, y), np.full(40, 3 * 73))
    assert launches
    (kernel,) = jaxfuse.explain(function, x, y).kernels
    assert " : 1.0f;" in kernel.source


def test_a_thread_takes_no_odd_part_of_a_longer_record():
    def parts(x, r):
        return jnp.concatenate([x * jnp.fmod(r, k) for k in (2.0, 3.0, 5.0)], -1)

    (kernel,) = jaxfuse.explain(parts, array(1 << 20, 5), array(1 << 20, 1)).kernels
    assert kernel.launch.vector_width != 5


def test_a_thread_takes_all_channels_of_an_odd_number_of_pixels():
    first, _ = jaxfuse.explain(lambda x: x.sum(0), array(11_184_811, 3)).kernels
    assert "lanes 3 over 1 x 1 threads" in first.launch.schedule


def test_a_sum_behind_a_roll_and_a_transpose_reads_along_memory():
    function = lambda x: jnp.roll(x.swapaxes(1, 2), 5, 1).sum(0)
    (kernel,) = jaxfuse.explain(function, array(16, 2048, 256)).kernels
    assert kernel.launch.schedule.startswith("lanes 2048 x 256 ")


@pytest.mark.parametrize(("function", "threads"), [(jnp.abs, 128), (jax.nn.mish, 16)])
def test_odd_columns_get_few_idle_threads_where_those_would_compute(function, threads):
    first, _ = jaxfuse.explain(lambda x: function(x).sum(0), array(100_000, 133)).kernels
    assert f" x {threads} threads" in first.launch.schedule.split(";")[0]
