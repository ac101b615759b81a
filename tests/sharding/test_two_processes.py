"""Two processes of two CPU devices each, joined by `jax.distributed` on loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from common import run_python

pytestmark = pytest.mark.jax_facing

WORKER = """
import json, sys, jax, numpy as np
address, number = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, initialization_timeout=60,
    cluster_detection_method="deactivate",
)
import emulator, jaxfuse
from sharding.meshes import collectives, make_mesh, normal

def loss(x):
    return (x * x * jax.numpy.arange(256.0)[:, None]).sum()

whole, rows, report = normal(256, 128), np.arange(256.0)[:, None], {}
with emulator.emulated() as backend:
    for kind in ("Explicit", "Auto"):
        backend.received.clear()
        sharding = jax.NamedSharding(make_mesh(kind), jax.P("x"))
        x = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        with jax.set_mesh(sharding.mesh):
            compiled = jaxfuse.fuse(jax.value_and_grad(loss)).lower(x).compile()
            value, gradient = compiled(x)
        np.testing.assert_allclose(value.addressable_data(0), (whole**2 * rows).sum(), 1e-5)
        for shard in gradient.addressable_shards:
            np.testing.assert_allclose(shard.data, (2 * whole * rows)[shard.index], 1e-5)
        report[kind] = [collectives(compiled), [max(shapes) for _, shapes in backend.received]]
print(json.dumps(report))
"""


def test_each_process_runs_the_kernels_of_its_own_devices():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda n: run_python(WORKER, address, n, JAX_PLATFORMS="cpu"), range(2))
    expected = [{"all-reduce": 1}, [[64, 128]] * 2]
    for output in outputs:
        (report,) = (line for line in output.splitlines() if line.startswith("{"))
        assert json.loads(report) == {"Explicit": expected, "Auto": expected}
