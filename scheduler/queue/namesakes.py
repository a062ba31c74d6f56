"""The active jobs by name, so that a singleton finds the oldest of its own without a search."""

from collections.abc import Sequence

from skerry.scheduler.model.job import Job, JobAttributes


class Namesakes:
    """Ids by instance, user and name. Jobs must be added oldest first."""

    def __init__(self) -> None:
        # A name that only one job has, as is usual where there are many, is spared its dict.
        self._ids: dict[tuple[int, str], dict[str, int | dict[int, None]]] = {}
        self._watched: set[tuple[int, str, str]] = set()

    def add(self, attributes: JobAttributes, ids: Sequence[int]) -> None:
        names = self._ids.setdefault((attributes.parent, attributes.user), {})
        known = names.get(attributes.name)
        if known is None:
            names[attributes.name] = ids[0] if len(ids) == 1 else dict.fromkeys(ids)
        elif isinstance(known, int):
            names[attributes.name] = dict.fromkeys([known, *ids])
        else:
            known.update(dict.fromkeys(ids))

    def oldest(self, job: Job) -> int:
        """Return the oldest that has the job's name, or the job's own id if none has."""
        user, name, parent = job.attributes[:3]
        known = self._ids.get((parent, user), {}).get(name, job.id)
        return known if isinstance(known, int) else next(iter(known))

    def watch(self, job: Job) -> int:
        """Return what `oldest` does, and have `remove` do so too, while that name is in use."""
        user, name, parent = job.attributes[:3]
        self._watched.add((parent, user, name))
        return self.oldest(job)

    def is_watched(self, job: Job) -> bool:
        user, name, parent = job.attributes[:3]
        return (parent, user, name) in self._watched

    def remove(self, job: Job) -> int | None:
        """Remove the job. Return the oldest that is left, if the name is watched."""
        user, name, parent = job.attributes[:3]
        names = self._ids[parent, user]
        known = names[name]
        if not isinstance(known, int) and len(known) > 1:
            del known[job.id]
            return next(iter(known)) if (parent, user, name) in self._watched else None
        del names[name]
        self._watched.discard((parent, user, name))
        if not names:
            del self._ids[parent, user]
        return None
