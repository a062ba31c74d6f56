"""A rank's own directories, which the janitor removes."""

import tempfile
from pathlib import Path

from skerry.api.client import address
from skerry.api.start.reaper import Janitor


def runtime_dir(janitor: Janitor) -> Path:
    return _make(janitor, "start-", address.runtime_dir(room=len("/start-12345678")))


def state_dir(janitor: Janitor) -> Path:
    return _make(janitor, "skerry-start-", Path(tempfile.gettempdir()).resolve())


def _make(janitor: Janitor, prefix: str, parent: Path) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    janitor.note("directory", directory)
    return directory
