"""Why a launch fails, and that as an event for the shepherd."""

from collections.abc import Collection, Iterable


class LaunchError(Exception):
    """Why a part's tasks cannot start, as one clause."""

    def __init__(self, note: str, exit_code: int | None = None, bad_cpus: Iterable[int] = ()):
        super().__init__(note)
        self.status = None if exit_code is None else exit_code << 8
        self.bad_cpus = sorted(bad_cpus)


def unusable_cpus(cpus: Collection[int]) -> LaunchError:
    names = ",".join(map(str, sorted(cpus)))
    subject = f"CPUs {names} are" if len(cpus) > 1 else f"CPU {names} is"
    return LaunchError(f"{subject} offline or outside the cpuset", bad_cpus=cpus)


def as_event(error: Exception) -> list[object]:
    if isinstance(error, LaunchError):
        return ["failed", str(error), error.status, error.bad_cpus]
    return ["failed", f"cannot start its tasks: {error}", None, []]
