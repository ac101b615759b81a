"""A short run of the fuzzer, and proof that it would notice a fault."""

from unittest import mock

import pytest

from common import slow
from fuzz.check import check
from fuzz.programs import generate
from jaxfuse.codegen.lowering.monoids import combined
from jaxfuse.ir.ops import OPS
from jaxfuse.planner.rules import reductions


@pytest.mark.parametrize("start", [0, 16, slow(32), slow(48)])
def test_random_programs_agree(start):
    trials = check(range(start, start + 16))
    assert [f"{trial.program}\n{trial.failure}" for trial in trials if trial.failure] == []
    assert sum(trial.launches > 0 for trial in trials) >= 10


def test_a_seed_decides_the_program():
    first, again, other = generate(7), generate(7), generate(8)
    assert str(first) == str(again) != str(other)
    assert [x.tobytes() for x in first.inputs] == [x.tobytes() for x in again.inputs]


def _failures_among_sums():
    seeds = (seed for seed in range(100) if "reduce_sum" in generate(seed).source)
    return [trial.failure for trial in check([next(seeds) for _ in range(4)]) if trial.failure]


def test_a_fault_in_the_planner_is_found():
    with mock.patch.dict(reductions._OPS, reduce_sum="max"):
        assert any("NumPy against JAX" in failure for failure in _failures_among_sums())


def test_a_fault_in_the_generated_code_is_found():
    def first_only(monoid, a, b):
        return a if monoid.op is OPS["add"] else combined(monoid, a, b)

    with mock.patch("jaxfuse.codegen.lowering.totals.combined", first_only):
        assert any("kernels against JAX" in failure for failure in _failures_among_sums())
