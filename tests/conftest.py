import gc
import os
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import needs
from tests.daemon import Daemon

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# By default, a seventh of the tests' time goes on scanning modules and collected tests.
gc.set_threshold(20_000)

# A run in the background of a shell ignores SIGINT, and would pass that on to what it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The sockets of the tests and of the programs that they run need short paths. `tmp_path` stays.
if len(tempfile.gettempdir()) > len("/var/tmp"):
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", tempfile.gettempdir())
    os.environ["TMPDIR"] = tempfile.tempdir = "/tmp"


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out tests that are slow, or need root, a program or a daemon of their own",
    )


def pytest_configure(config):
    needs.is_quick = config.getoption("quick")
    if needs.is_quick:
        config.option.reportchars = "fE"


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if "serve" in item.fixturenames or item.get_closest_marker("slow"):
        needs.a_full_run()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = needs.is_quick or item.get_closest_marker("gpu")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr[2]}"
    return report


@pytest.fixture
def short_path():
    """A directory for sockets, whose paths `tmp_path` may be too long for."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def serve(tmp_path_factory):
    """Starts real daemons with the given options, and ends them and their jobs afterwards."""
    with ExitStack() as started:

        def start(*options, **how):
            daemon = Daemon(tmp_path_factory.mktemp("daemon"), options, **how)
            started.callback(daemon.close)
            return daemon.start()

        yield start


@pytest.fixture
def in_process(tmp_path_factory):
    """Starts daemons in this process, on virtual time: see `Rig` for the options."""
    from tests.scheduler.daemon.rig import Rig

    with ExitStack() as started:
        yield lambda **options: started.enter_context(
            Rig(tmp_path_factory.mktemp("rig"), **options)
        )
