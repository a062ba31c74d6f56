"""A rank's own directories, which the janitor removes."""

import tempfile
from pathlib import Path

from skerry.api import address
from skerry.api.start.janitor import Janitor


def runtime_dir(janitor: Janitor) -> Path:
    return _make(janitor, "start-", address.runtime_dir())


def state_dir(janitor: Janitor) -> Path:
    return _make(janitor, "skerry-start-", None)


def _make(janitor: Janitor, prefix: str, parent: Path | None) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
    janitor.note("directory", directory)
    return directory
