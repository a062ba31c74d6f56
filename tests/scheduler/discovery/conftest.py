import pytest

from tests.scheduler.discovery.fake_machine import FakeMachine
from tests.scheduler.discovery.fake_nvml import FakeDriver


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(tmp_path):
    """Two sockets of two cores, with the device files of eight GPUs."""
    machine = FakeMachine(tmp_path, [[(0,), (1,)], [(2,), (3,)]])
    machine.device_files(8)
    return machine


@pytest.fixture
def discover_with(machine, driver):
    def discover_with(gpus, version="580.105.08", start_status=0, **environ):
        driver.set(gpus, version, start_status)
        return machine.discover(driver.environ | environ)

    return discover_with
