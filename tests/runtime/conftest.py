import sys

import jax
import pytest

from runtime import fake_driver


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the launcher is built on Linux")
    return fake_driver.install(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(installed):
    """The state of the fake driver, which starts as a whole H100's."""
    installed.reset()
    with jax.default_device(jax.devices("cpu")[0]):
        yield installed
