"""All users' lines as one: by urgency, then by who has used least of late, then by age."""

from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.fairshare import Fairness
from skerry.scheduler.queue.line import Line


class Lines:
    def __init__(self, fairness: Fairness) -> None:
        self._fairness = fairness
        self._by_user: dict[str, Line] = {}
        self.are_shared = False  # whether a second user has ever waited here

    def __contains__(self, job: Job) -> bool:
        return job in self._by_user.get(job.attributes.user, ())

    def __len__(self) -> int:
        return sum(map(len, self._by_user.values()))

    def copy(self, fairness: Fairness) -> "Lines":
        twin = Lines(fairness)
        twin._by_user = {user: line.copy() for user, line in self._by_user.items()}
        twin.are_shared = self.are_shared
        return twin

    @property
    def top_urgency(self) -> int:
        return max((line.top_urgency for line in self._by_user.values()), default=0)

    def users_at(self, urgency: int) -> list[str]:
        return [user for user, line in self._by_user.items() if line.has_urgency(urgency)]

    def of(self, job: Job) -> Line:
        """The line that it waits in."""
        return self._by_user[job.attributes.user]

    def goes_before(self, job: Job, other: Job) -> bool:
        if job.urgency != other.urgency:
            return job.urgency > other.urgency
        if job.attributes.user == other.attributes.user:
            return job.id < other.id
        standing = self._fairness.standing
        return (standing(job.attributes.user), job.id) < (standing(other.attributes.user), other.id)

    def add(self, job: Job) -> None:
        line = self._by_user.get(job.attributes.user)
        if line is None:
            self.are_shared |= bool(self._by_user)
            self._by_user = {user: line for user, line in self._by_user.items() if line}
            line = self._by_user[job.attributes.user] = Line()
        line.add(job)

    def remove(self, job: Job) -> None:
        self._by_user[job.attributes.user].remove(job)

    def first(self) -> Job | None:
        """Among those that are not parked."""
        best = None
        for line in self._by_user.values():
            job = line.first()
            if job and (best is None or self.goes_before(job, best)):
                best = job
        return best

    def unpark_all(self) -> None:
        for line in self._by_user.values():
            line.unpark_all()
