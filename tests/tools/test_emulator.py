"""The emulator gives CUDA's results, and catches the faults that it promises to."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from emulator import EmulatorError, emulate, run_code
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode

X = np.arange(128, dtype=np.float32)
REWRITE = "wall[i] = x[i]; team.sync(); %s team.wait_for_readers(); wall[i] = 0;"


def kernel(body, *, before="", parameters="const float* x, float* y", **launch):
    source = f"""{before}
extern "C" __global__ void __launch_bounds__(64) probe({parameters}) {{
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  {body}
}}"""
    return DeviceCode("probe", source, (), (2, 1, 1), (64, 1, 1), **launch)


def run(code, runner=emulate, **options):
    return runner(code, [X], [jax.ShapeDtypeStruct(X.shape, X.dtype)], **options)[0]


def test_pointers_may_come_in_a_struct():
    code = kernel(
        "p.y[i] = 2 * __ldg(p.x + i);",
        before="struct Pointers { const float* x; float* y; };",
        parameters="const __grid_constant__ Pointers p",
    )
    np.testing.assert_array_equal(run(code, run_code, aliases={0: 0}), 2 * X)


@pytest.mark.parametrize("sanitize", [False, True])
def test_block_sum_with_shuffles_and_shared_memory(sanitize):
    block_sum = """template <class T> __device__ T block_sum(T v) {
      __shared__ T warps[2];
      for (int flip = 16; flip; flip /= 2) v += __shfl_xor_sync(~0u, v, flip);
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
      __syncthreads();
      return warps[0] + warps[1];
    }"""
    sums = run(kernel("y[i] = block_sum(x[i]);", before=block_sum), run_code, sanitize=sanitize)
    np.testing.assert_array_equal(sums, X.reshape(2, 64).sum(1).repeat(64))


def test_shuffles_keep_to_their_width():
    body = "y[i] = __shfl_down_sync(~0u, x[i], 3, 8) + 1000 * __shfl_sync(~0u, x[i], 1, 4);"
    expected = np.where(X % 8 < 5, X + 3, X) + 1000 * (X // 4 * 4 + 1)
    np.testing.assert_array_equal(run(kernel(body), run_code), expected)


def test_blocks_of_a_cluster_read_each_others_shared_memory():
    body = """__shared__ float fixed[64];
      extern __shared__ __align__(16) float sized[];
      fixed[t] = x[i], sized[t] = 1000 * x[i];
      jf::cluster_sync();
      unsigned other = 1 - jf::cluster_rank();
      y[i] = jf::cluster_peer(fixed, other)[t] + *jf::cluster_peer(sized + t, other) - fixed[t];
      jf::cluster_sync();"""
    code = kernel(body, before='#include "cluster.cuh"', shared_bytes=256, cluster=2)
    np.testing.assert_array_equal(run(code), 1001 * np.roll(X, 64) - X)


def test_only_a_read_of_a_peer_needs_a_barrier_after_it():
    def cluster(*steps):
        start = "__shared__ float s[64]; unsigned other = 1 - jf::cluster_rank();"
        body = "jf::cluster_sync();".join([start, *steps])
        return kernel(body, before='#include "cluster.cuh"', cluster=2)

    writes = cluster("jf::cluster_peer(s, other)[t] = x[i];", "y[i] = s[t];")
    np.testing.assert_array_equal(run(writes), np.roll(X, 64))
    with pytest.raises(EmulatorError, match="after that block ended"):
        run(cluster("s[t] = x[i];", "y[i] = jf::cluster_peer(s, other)[t];"))


def run_teams(body, runner=emulate, blocks=4, teams=2, **changes):
    """All threads of the grid, one for each element of X, share `wall`, after the counters."""
    include = '#include "grid.cuh"'
    start = f"""jf::GridBarrier<{blocks}> team(scratch);
      float* wall = (float*)(scratch + {128 * teams});
      unsigned size = {X.size // teams}, mirror = i / size * size + size - 1 - i % size;"""
    code = replace(
        kernel(start + body, before=include, parameters="const float* x, float* y, char* scratch"),
        headers=included(include),
        grid=(blocks * teams, 1, 1),
        block=(X.size // (blocks * teams), 1, 1),
        **{"team_blocks": blocks, "barrier_bytes": 128 * teams} | changes,
    )
    scratch = jax.ShapeDtypeStruct((128 * teams + X.nbytes + 4,), np.uint8)
    return runner(code, [X], [jax.ShapeDtypeStruct(X.shape, X.dtype), scratch])[0]


@pytest.mark.parametrize(("blocks", "teams"), [(4, 2), (64, 1)])
def test_blocks_of_a_team_wait_for_each_other(blocks, teams):
    body = """float v = x[i];
      for (int step = 0; step < 3; ++step) {
        team.wait_for_readers();
        wall[i] = v;
        team.sync();
        v = wall[mirror] + 1;
        team.done_reading();
      }
      y[i] = wall[128] = v;"""  # the scratch may depend on the order
    expected = X.reshape(teams, -1)[:, ::-1].ravel() + 3
    np.testing.assert_array_equal(run_teams(body, run_code, blocks, teams), expected)


@pytest.mark.parametrize(
    ("body", "changes", "message"),
    [
        ("wall[i] = x[i]; y[i] = wall[mirror];", {}, "a race"),
        (REWRITE % "y[i] = wall[mirror];", {}, "a race"),
        (REWRITE % "team.done_reading(); y[i] = wall[mirror];", {}, "a race"),
        ("if (blockIdx.x != 6) team.sync();", {}, "not all blocks"),
        ("if (t) team.sync(); else team.sync();", {}, "not all threads"),
        ("team.sync(); scratch[0] = 0; team.sync();", {}, "overwritten"),
        ("team.sync();", {"barrier_bytes": 128}, "not zeroed"),
        ("team.sync();", {"team_blocks": 2}, "a barrier of 4 blocks in a team of 2"),
    ],
)
def test_faults_of_teams_are_reported(body, changes, message):
    with pytest.raises(EmulatorError, match=message):
        run_teams(body, **changes)


def test_unwritten_results_are_poisoned():
    assert (run(kernel("if (i) y[i] = 0;")) > 1e30).tolist() == [True] + [False] * 127


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("if (t) __syncthreads();", {}, "same barrier"),
        ("if (t != 5) y[i] = __shfl_xor_sync(~0u, x[i], 1);", {}, "not all lanes"),
        ("if (!i) *(uint4*)y = *(const uint4*)(x + 1);", {}, "misaligned"),
        ("if (!i) *(uint2*)(y + 1) = uint2{1, 2};", {}, "misaligned"),
        ("y[i] = x[i + 1];", {}, "out of bounds"),
        ("y[int(i) - 1] = 0;", {}, "out of bounds"),
        ("y[i] = x[int(i) - 1];", {"sanitize": True}, "heap-buffer-overflow"),
        ("y[i] = int(x[i]) + 2147483647;", {"sanitize": True}, "signed integer overflow"),
        ("const_cast<float*>(x)[i] = 1;", {}, "write to operand 0"),
        ("y[i] = x[127 - i];", {"aliases": {0: 0}}, "a race"),
        ("__shared__ float s[64]; s[t] = x[i]; y[i] = s[63 - t];", {}, "a race"),
        ("y[i] = nonsense;", {}, r"probe\.cu:4.*nonsense"),
    ],
)
def test_faults_are_reported(body, options, message):
    with pytest.raises(EmulatorError, match=message):
        run(kernel(body), **options)
