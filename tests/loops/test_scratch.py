"""Arrays that outgrow a thread's local memory go to global scratch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import emulator
import jaxfuse
from jaxfuse.frontend.backends import DeviceBackend
from jaxfuse.ir.gpu import H100
from loops.loop_checks import assert_fuses, integers, loops_left


@jax.vmap
def alignment(a, b):
    """The edit distance, and a digest of the edits, which are read back off the whole table."""
    n = len(a) + 1

    def fill(k, table):
        i, j = k // n, k % n
        change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
        best = jnp.minimum(change, jnp.minimum(table[i - 1, j], table[i, j - 1]) + 1)
        return table.at[i, j].set(jnp.where(i * j == 0, i + j, best))

    def trace_back(table):
        def step(_, state):
            i, j, digest = state
            costs = jnp.stack([table[i - 1, j - 1], table[i - 1, j], table[i, j - 1]])
            move = jnp.argmin(costs)
            return (
                jnp.maximum(i - (move != 2), 1),
                jnp.maximum(j - (move != 1), 1),
                digest * 3 + move,
            )

        return lax.fori_loop(0, 2 * n, step, (n - 1, n - 1, 0))[2]

    def attempt(digest, shift):
        table = lax.fori_loop(0, n * n, fill, jnp.full((n, n), shift))
        return digest + trace_back(table), table[-1, -1]

    return lax.scan(attempt, 0, jnp.arange(2))


def strings(lanes, length):
    both = integers(0, 4, 2, lanes, length)
    return both[0], both[1]


def shapes(lanes, length):
    return [jax.ShapeDtypeStruct((lanes, length), np.int32)] * 2


@pytest.mark.parametrize("length", [64, 200])
def test_a_table_for_each_lane_fuses(length):
    report = jaxfuse.explain(alignment, *shapes(1 << 15, length))
    assert not loops_left(report)
    assert any("global scratch" in kernel.launch.schedule for kernel in report.kernels)


@pytest.mark.parametrize("length", [64, 200])
def test_a_table_in_scratch_is_right(length, launches):
    with emulator.kernels(sanitize=True):
        assert_fuses(launches, alignment, *strings(11, length))
    assert DeviceBackend(H100).code(launches[0]).scratch_bytes >= 11 * length**2 * 4


def test_each_device_has_scratch_of_its_own(launches):
    with emulator.kernels():
        args = strings(40, 33)
        sharding = NamedSharding(Mesh(jax.devices(), ("lanes",)), PartitionSpec("lanes"))
        actual = jax.jit(jaxfuse.fuse(alignment))(*jax.device_put(args, sharding))
        jax.tree.map(np.testing.assert_array_equal, actual, alignment(*args))
    assert launches


def test_scratch_is_bounded_by_what_xla_holds():
    """Each thread would have a copy of an array that XLA has once."""

    def shared_table(x):
        def step(state, _):
            table, x = state
            return (jnp.roll(table, 1) + 1, x + table[x.astype(int)]), None

        return lax.scan(step, (jnp.arange(4096.0), x), length=1000)[0][1]

    report = jaxfuse.explain(shared_table, jax.ShapeDtypeStruct((1 << 20,), np.float32))
    assert not any("global scratch" in kernel.launch.schedule for kernel in report.kernels)
