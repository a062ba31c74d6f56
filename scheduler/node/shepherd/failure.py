from collections.abc import Iterable


class LaunchError(Exception):
    """Why a part's tasks cannot start, as one clause."""

    def __init__(self, note: str, exit_code: int | None = None, bad_cpus: Iterable[int] = ()):
        super().__init__(note)
        self.status = None if exit_code is None else exit_code << 8
        self.bad_cpus = sorted(bad_cpus)
