"""What a test needs from outside the checkout. Each call skips the test if that is missing."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
is_quick = False  # set by --quick


def shared(relative):
    path = SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"needs the public test data at ../shared/data/{relative}")
    return path


def each_shared(pattern):
    """Parameters for every matching file, or one skipped parameter if the data is missing."""
    missing = pytest.mark.skip(reason=f"needs the public test data at ../shared/data/{pattern}")
    paths = sorted(SHARED_DATA.glob(pattern))
    return [pytest.param(path, id=path.name) for path in paths] or [
        pytest.param(None, marks=missing)
    ]


def a_full_run():
    if is_quick:
        pytest.skip("left out by --quick")


def program(name):
    a_full_run()
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


maestro = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="Maestro 1.2.1 needs Python 3.13 or earlier"
)


def root():
    a_full_run()
    if os.geteuid() != 0:
        pytest.skip("needs root")
