"""The kernels of the benchmark's whole programs match `jax.jit` at their small sizes.

A few quick ones stand for the rest: `python -m benchmarks.run programs --small` checks them all.
"""

import jax
import pytest

import emulator
import jaxfuse
from benchmarks import checks, workloads
from common import slow

QUICK = ["optx_newton", "interp_table", slow("hmm_forward_32"), "wave_1024", "nbody_32", "dtw"]
FIELDS = [slow(program.name) for program in workloads.FIELDS]


@pytest.mark.parametrize("name", QUICK + FIELDS)
def test_matches_jax(name):
    (program,) = workloads.select([name])
    for module in program.needs:
        pytest.importorskip(module)
    args = jax.jit(lambda: program.args(small=True))()
    expected = jax.jit(program.fn)(*args)
    with emulator.kernels():
        results = jax.block_until_ready(jaxfuse.fuse(program.fn)(*args))
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    check = checks.compare(program, results, expected)
    assert check["ok"] and check.get("worst_output_error", 0) <= check["tolerance"]
