import os

import pytest

from tests.netns import Network
from tests.scheduler.discovery.fake_nvml import FakeDriver, gpu


@pytest.fixture(scope="session")
def four_gpus(tmp_path_factory):
    """The variables that give this machine four GPUs."""
    driver = FakeDriver(tmp_path_factory.mktemp("driver"))
    driver.set([gpu(n) for n in range(4)])
    return driver.environ


@pytest.fixture
def two_cpus():
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    return cpus[:2]


@pytest.fixture
def network():
    with Network() as made:
        yield made
