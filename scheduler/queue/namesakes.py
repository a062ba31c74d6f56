"""The active jobs by name, so that a singleton finds the oldest of its own without a search."""

from collections import deque
from collections.abc import Container, Sequence
from operator import attrgetter, countOf

from skerry.scheduler.model.job import Job


class _Line(deque[int]):
    """Ids, oldest first. The first is of an active job; some others may have ended."""

    __slots__ = ("ended",)

    def __init__(self, ids: Sequence[int]) -> None:
        super().__init__(ids)
        self.ended = 0

    def note_end(self, active: Container[int]) -> None:
        self.ended += 1
        while self and self[-1] not in active:
            self.pop()
            self.ended -= 1
        while self and self[0] not in active:
            self.popleft()
            self.ended -= 1
        if self.ended > len(self) // 2:
            left = list(filter(active.__contains__, self))
            self.clear()
            self.extend(left)
            self.ended = 0


class Namesakes:
    """The `active` jobs by instance, user and name. They must be added oldest first."""

    def __init__(self, active: Container[int]) -> None:
        self._active = active
        # A name that only one job has, as is usual where there are many, is spared its line.
        self._ids: dict[tuple[int, str], dict[str, int | _Line]] = {}
        self._watched: set[tuple[int, str, str]] = set()

    def add(self, jobs: Sequence[Job]) -> None:
        """Add jobs of one user and instance."""
        names = self._ids.setdefault(_key(jobs[0])[:2], {})
        are_copies = len(jobs) > 1 and jobs[0].name is jobs[-1].name and _have_one_name(jobs)
        for job in jobs[:2] if are_copies else jobs:
            known = names.setdefault(job.name, job.id)
            if not isinstance(known, int):
                known.append(job.id)
            elif known != job.id:
                names[job.name] = _Line([known, job.id])
        if are_copies and isinstance(line := names[jobs[0].name], _Line):
            line.extend([job.id for job in jobs[2:]])

    def shrink(self) -> None:
        """Free the room of names that are gone."""
        self._ids = {key: dict(names) for key, names in self._ids.items()}

    def oldest(self, job: Job) -> int:
        """Return the oldest that has the job's name, or the job's own id if none has."""
        parent, user, name = _key(job)
        known = self._ids.get((parent, user), {}).get(name, job.id)
        return known if isinstance(known, int) else known[0]

    def watch(self, job: Job) -> int:
        """Return what `oldest` does, and have `remove` do so too, while that name is in use."""
        self._watched.add(_key(job))
        return self.oldest(job)

    def is_watched(self, job: Job) -> bool:
        return _key(job) in self._watched

    def remove(self, job: Job) -> int | None:
        """Remove a job that has just ended. Return the oldest that is left, if it is watched."""
        parent, user, name = _key(job)
        names = self._ids[parent, user]
        known = names[name]
        if not isinstance(known, int):
            known.note_end(self._active)
            if known:
                return known[0] if (parent, user, name) in self._watched else None
        del names[name]
        self._watched.discard((parent, user, name))
        if not names:
            del self._ids[parent, user]
        return None


def _key(job: Job) -> tuple[int, str, str]:
    return job.attributes.parent, job.attributes.user, job.name


def _have_one_name(jobs: Sequence[Job]) -> bool:
    return countOf(map(attrgetter("name"), jobs), jobs[0].name) == len(jobs)
