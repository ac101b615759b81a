import jax
import pytest

import emulator
from sharding.meshes import make_mesh


@pytest.fixture(scope="module")
def _emulated():
    with emulator.emulated() as backend:
        yield backend


@pytest.fixture
def kernels(_emulated):
    """The emulated back end, with no launch received yet."""
    _emulated.received.clear()
    return _emulated


@pytest.fixture(params=["Explicit", "Auto"])
def mesh(request):
    with jax.set_mesh(make_mesh(request.param)):
        yield make_mesh(request.param)
