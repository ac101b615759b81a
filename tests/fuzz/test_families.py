"""A few programs of each family, and proof that plain JAX is an exact referee for them."""

import itertools
from dataclasses import replace
from random import Random

import jax
import numpy as np
import pytest
from jax import lax

from fuzz import algorithms, indexing
from fuzz.check import check
from fuzz.families import FAMILIES, family_of
from fuzz.programs import generate
from fuzz.scope import Draft, Scope


def seeds_of(family):
    return (seed for seed in itertools.count() if family_of(seed) == family)


def test_a_third_of_the_seeds_have_a_family():
    families = [family_of(seed) for seed in range(1000)]
    assert set(families) == {None, *FAMILIES}
    assert 620 < families.count(None) < 710


@pytest.mark.parametrize("family", FAMILIES)
def test_programs_of_a_family_agree(family):
    trials = check(list(itertools.islice(seeds_of(family), 2)))
    assert [f"{trial.program}\n{trial.failure}" for trial in trials if trial.failure] == []


@pytest.mark.slow
def test_totals_do_not_round():
    """If they did, they would come out otherwise in float64."""
    programs = (generate(seed) for seed in seeds_of("totals"))
    narrow = (p for p in programs if not p.x64 and "random" not in p.source)
    for program in itertools.islice(narrow, 8):
        wide = replace(program, source=program.source.replace("f32", "f64"))
        inputs = [x.astype(np.float64) if x.dtype == np.float32 else x for x in program.inputs]
        results = program.transformed(lambda function: function)(*program.inputs)
        with jax.enable_x64():
            exact = wide.transformed(lambda function: function)(*inputs)
        for got, want in zip(results, exact, strict=True):
            np.testing.assert_array_equal(np.asarray(got, want.dtype), want, str(program))


@pytest.mark.parametrize("mode", ["clip", "drop", "promise_in_bounds"])
def test_windows_that_are_set_never_meet(mode):
    for seed in range(10):
        draft = Draft(Random(seed), [3], [], False, finite=True, largest=2500, x64=False)
        scope = Scope(draft)
        windows = indexing._windows(scope, apart=True)
        indices, _ = indexing._indices(scope, windows, mode, apart=True, is_scattered=True)
        zeros, ones = np.zeros(windows.shape, np.int32), np.ones(windows.stacked_shape, np.int32)
        numbers = lax.ScatterDimensionNumbers(*windows.numbers)
        writes = lax.scatter_add(zeros, draft.inputs[indices.name], ones, numbers, mode=mode)
        assert writes.max() <= 1
        assert mode == "drop" or writes.sum() == ones.size


def test_an_algorithm_that_the_cpu_lacks_is_recognised():
    x, dims = np.full(4, 257, np.float32), (((0,), (0,)), ((), ()))
    named, spelled_out = (algorithms.names(flag)["dot_by"] for flag in (False, True))
    with jax.default_device(jax.devices("cpu")[0]):
        assert spelled_out(jax.numpy.bfloat16, x, x, dims) == 4 * 256**2
        with pytest.raises(ValueError) as refusal:
            named(jax.numpy.bfloat16, x, x, dims)
    assert algorithms.is_refusal(refusal.value)
