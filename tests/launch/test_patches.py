"""Patches of lanes in reductions over pairs: where they are chosen, and that they are right."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import emulator
import jaxfuse
from common import array
from jaxfuse.launch import choose
from jaxfuse.launch.patches import with_patches
from planner.helpers import assert_as_in_jax, kernels_of, whole_numbers


def distances(a, b):
    return abs(a[:, None] - b).sum(-1)


def min_plus(a, b):
    return (a[:, :, None] + b).min(1)


def batched(a, b):
    return jnp.maximum(a[:, None], b).sum(2)


def counts(x, edges):
    return (jnp.fmod(x, 3.0) < edges[:, None]).sum(1)


CASES = {
    "along rows": (distances, [(24, 260), (12, 260)], "(6 x 3) points"),
    "down columns": (min_plus, [(12, 40), (40, 256)], "x 4) points"),
    "a split row": (distances, [(8, 140_001), (12, 140_001)], ") points; row 140001 over 18 x"),
    "outer runs": (batched, [(16, 30, 37), (12, 30, 37)], " x 1) points"),
    "one run": (counts, [(9001,), (15,)], "1 x 5 points"),
}


@pytest.mark.parametrize("name", CASES)
def test_patches_are_right(name, monkeypatch, launches):
    def however_few_blocks(plan, schedule, gpu):
        return with_patches(
            plan, schedule, replace(gpu, tuning=replace(gpu.tuning, patch_blocks=0))
        )

    monkeypatch.setattr(choose, "with_patches", however_few_blocks)
    function, shapes, described = CASES[name]
    args = [whole_numbers(*shape, seed=n) for n, shape in enumerate(shapes)]
    with emulator.kernels(sanitize=True):
        assert_as_in_jax(function, *args)
    assert launches
    assert described in kernels_of(function, *args)[0].launch.schedule


def test_a_few_long_rows_of_pairs_are_split_until_patches_fill_the_gpu():
    pairs, _ = kernels_of(lambda x: distances(x, x), array(12, 1 << 22))
    assert "(6 x 4) points" in pairs.launch.schedule and pairs.launch.grid >= 4 * 132


def test_a_kernel_that_waits_for_memory_gets_no_patches():
    (kernel,) = kernels_of(lambda x, w: (x * w).sum(1), array(65536, 1024), array(1024))
    assert "1 x 1 points; row" in kernel.launch.schedule


def test_lanes_that_one_warp_takes_stay_apart():
    """The warp's threads share those loads already."""
    function = lambda x, w: (x * jnp.exp(w)[..., None]).sum(1)
    lookups = lambda table, at, w: function(table[at], w)
    at = jax.ShapeDtypeStruct((2_000_003, 16), jnp.int32)
    (kernel,) = jaxfuse.explain(lookups, array(4489, 3), at, array(*at.shape)).kernels
    assert "x 256 threads, 1 x 1 points; row" in kernel.launch.schedule
