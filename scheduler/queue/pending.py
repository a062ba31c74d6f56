"""The waiting jobs in order: by urgency, then by whose user has used least of late, then by age.

One user's jobs with the same request, under the same caps, form a *request class*, and those of
them with the same duration and urgency a *duration class*. A whole class is *parked*, and so passed
over, at once: 100,000 equal jobs cost one failed match.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush
from math import expm1, inf, log

from skerry.scheduler.model.job import MAX_URGENCY, Job

# What a user holds now counts as if held this much longer, so that starts alternate between users.
_AHEAD_SECONDS = 60.0
# A job's urgency negated, and its id; a number that breaks ties; and the class that had that job.
_Entry = tuple[int, int, int, "_DurationClass | _RequestClass"]


@dataclass(slots=True)
class _Account:
    at: float  # of its last change. Reading must not move it: a report may bear an earlier time.
    used: float = 0.0  # in seconds of the whole cluster, as of `at`
    holding: float = 0.0  # a fraction of the cluster


class FairShare:
    """Each user's recent use: the fraction of the cluster that they have held, fading with time.

    With a half-life of 0, all users stand equal.
    """

    def __init__(self, half_life: float = 0.0) -> None:
        self._mean_life = half_life / log(2)
        self._accounts: dict[str, _Account] = {}
        self._usage: dict[str, float] = {}  # a cache, as of the last tick
        self._now = 0.0

    def tick(self, now: float) -> None:
        self._now = now
        self._usage.clear()

    def shift(self, by: float) -> None:
        self.tick(self._now + by)
        for account in self._accounts.values():
            account.at += by

    def change(self, user: str, fraction: float, at: float) -> None:
        """Note that the user holds so much more from that time on."""
        if self._mean_life:
            account = self._accounts.get(user) or self._accounts.setdefault(user, _Account(at))
            if at > account.at:
                account.used, account.at = self._used(account, at), at
            account.holding = max(account.holding + fraction, 0.0)
            self._usage.pop(user, None)

    def refund(self, user: str, fraction: float, seconds: float) -> None:
        """Forget that the user has held so much for so long, up to their last change."""
        if account := self._accounts.get(user):
            charged = fraction * self._mean_life * -expm1(-seconds / self._mean_life)
            account.used = max(account.used - charged, 0.0)
            self._usage.pop(user, None)

    def usage(self, user: str) -> float:
        """Return the user's recent use as of the last tick. Whoever has less goes first."""
        usage = self._usage.get(user)
        if usage is None:
            account, usage = self._accounts.get(user), 0.0
            if account:
                usage = self._used(account, self._now) + account.holding * _AHEAD_SECONDS
            self._usage[user] = usage
        return usage

    def account_of(self, user: str) -> tuple[float, float] | None:
        """Return the time of the user's last change, and their use until then."""
        account = self._accounts.get(user)
        return (account.at, account.used) if account else None

    def resume(self, accounts: Mapping[str, tuple[float, float]]) -> None:
        """Put back what `account_of` gave. What users hold now stays as it is."""
        for user, (at, used) in accounts.items() if self._mean_life else ():
            account = self._accounts.setdefault(user, _Account(at))
            account.at, account.used = at, used

    def _used(self, account: _Account, now: float) -> float:
        faded = -expm1((account.at - now) / self._mean_life) if now > account.at else 0.0
        return account.used + (account.holding * self._mean_life - account.used) * faded


class _Heap:
    """A priority queue of classes, by their first jobs.

    An entry may be too early, and is corrected once it is on top. So removing a job costs nothing
    here, nor does putting back the one that was first, as happens after every exit.
    """

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def offer(self, member: "_DurationClass | _RequestClass", job: Job | None) -> None:
        """List the class no later than that job of it, unless it is parked."""
        if job and not member.is_parked:
            turn = -job.urgency, job.id
            if member.turn is None or turn < member.turn:
                member.turn = turn
                heappush(self._entries, (*turn, id(member), member))

    def first(self) -> Job | None:
        """Return the first job that is not parked."""
        entries = self._entries
        while entries:
            urgency, job_id, _, member = entries[0]
            if member.turn != (urgency, job_id):  # An earlier entry has replaced this one.
                heappop(entries)
                continue
            job = None if member.is_parked else member.first()
            # A lone entry, as that of a sweep, need not be corrected.
            if job and (len(entries) == 1 or (job.id == job_id and job.urgency == -urgency)):
                return job
            heappop(entries)
            member.turn = None
            self.offer(member, job)
        return None


class _DurationClass:
    __slots__ = ("ids", "is_parked", "jobs", "turn")

    def __init__(self) -> None:
        self.turn: tuple[int, int] | None = None  # that of its entry in the heap, if it has one
        self.is_parked = False
        self.jobs: dict[int, Job] = {}  # They join in any order, as when they are released.
        self.ids: list[int] = []  # a heap, with some that have left

    def first(self) -> Job | None:
        while self.ids and self.ids[0] not in self.jobs:
            heappop(self.ids)
        return self.jobs[self.ids[0]] if self.ids else None


class _RequestClass(_Heap):
    __slots__ = ("by_duration", "is_parked", "key", "shortest", "turn")

    def __init__(self, key: Hashable) -> None:
        super().__init__()
        self.turn: tuple[int, int] | None = None
        self.key, self.is_parked = key, False
        self.by_duration: dict[tuple[float, int], _DurationClass] = {}  # and by urgency
        self.shortest: float | None = None  # of its durations, once that has been worked out


class UserQueue(_Heap):
    """One user's waiting jobs: the most urgent first, and then the oldest."""

    def __init__(self) -> None:
        super().__init__()
        self._by_key: dict[Hashable, _RequestClass] = {}
        self._class_of: dict[int, _RequestClass] = {}
        self._parked: list[tuple[_RequestClass, _DurationClass]] = []  # one of each pair is
        self._last: Job | None = None  # the last to be added
        self.classes_at = [0] * (MAX_URGENCY + 1)  # how many duration classes have each urgency

    def __contains__(self, job: Job) -> bool:
        return job.id in self._class_of

    def __len__(self) -> int:
        return len(self._class_of)

    def copy(self) -> "UserQueue":
        twin = UserQueue()
        twin.classes_at = self.classes_at.copy()
        for old in self._by_key.values():
            alike = twin._by_key[old.key] = _RequestClass(old.key)
            alike.is_parked, alike.shortest = old.is_parked, old.shortest
            for key, each in old.by_duration.items():
                same = alike.by_duration[key] = _DurationClass()
                same.jobs, same.ids, same.is_parked = each.jobs.copy(), each.ids[:], each.is_parked
                twin._class_of |= dict.fromkeys(same.jobs, alike)
                twin._parked += [(alike, same)] if alike.is_parked or same.is_parked else []
                alike.offer(same, same.first())
            twin.offer(alike, alike.first())
        return twin

    def add(self, job: Job) -> None:
        last, self._last, alike = self._last, job, None
        # For copies, this spares hashing the request.
        if last and last.request is job.request and last.attributes is job.attributes:
            alike = None if last.setback or job.setback else self._class_of.get(last.id)
        if alike is None:
            request_key = _request_key(job)
            alike = self._by_key.get(request_key)
            alike = alike or self._by_key.setdefault(request_key, _RequestClass(request_key))
        self._class_of[job.id], key = alike, (job.span or inf, job.urgency)
        same = alike.by_duration.get(key)
        if same is None:
            same = alike.by_duration[key] = _DurationClass()
            self.classes_at[job.urgency] += 1
            if alike.shortest is None or key[0] < alike.shortest:
                alike.shortest = alike.shortest and key[0]  # If unknown, it stays so.
                if alike.is_parked:  # This one may fit where longer ones did not.
                    alike.is_parked = False
                    self.offer(alike, alike.first())
        same.jobs[job.id] = job
        heappush(same.ids, job.id)
        alike.offer(same, job)
        self.offer(alike, job)

    def remove(self, job: Job) -> None:
        alike, key = self._class_of.pop(job.id), (job.span or inf, job.urgency)
        del (jobs := alike.by_duration[key].jobs)[job.id]
        if not jobs:
            del alike.by_duration[key]
            self.classes_at[job.urgency] -= 1
            if key[0] == alike.shortest:
                alike.shortest = None
            if not alike.by_duration:
                del self._by_key[alike.key]

    def shortest_like(self, job: Job) -> float:
        """Return the least duration in the job's request class; math.inf if none has a limit."""
        alike = self._class_of[job.id]
        if alike.shortest is None:
            alike.shortest = min(alike.by_duration)[0]
        return alike.shortest

    def park_duration_class(self, job: Job) -> None:
        self._note_parking(job)[1].is_parked = True

    def park_request_class(self, job: Job) -> None:
        self._note_parking(job)[0].is_parked = True

    def unpark_all(self) -> None:
        while self._parked:
            alike, same = self._parked.pop()
            alike.is_parked = same.is_parked = False
            alike.offer(same, same.first())
            self.offer(alike, alike.first())

    def _note_parking(self, job: Job) -> tuple[_RequestClass, _DurationClass]:
        alike = self._class_of[job.id]
        self._parked.append((alike, alike.by_duration[job.span or inf, job.urgency]))
        return self._parked[-1]


def _request_key(job: Job) -> Hashable:
    attributes, setback = job.attributes, job.setback
    avoids = setback.failed_on if setback and setback.wary_until is not None else None
    capped_with = attributes.max_running and attributes.submission_id
    return job.request, attributes.queue, capped_with, attributes.preemptible_after, avoids


class PendingQueue:
    """All users' queues as one."""

    def __init__(self, fairshare: FairShare) -> None:
        self._fairshare = fairshare
        self._by_user: dict[str, UserQueue] = {}
        self.is_shared = False  # whether a second user has ever waited here

    def __contains__(self, job: Job) -> bool:
        return job in self._by_user.get(job.attributes.user, ())

    def __len__(self) -> int:
        return sum(map(len, self._by_user.values()))

    def copy(self, fairshare: FairShare) -> "PendingQueue":
        twin = PendingQueue(fairshare)
        twin._by_user = {user: queue.copy() for user, queue in self._by_user.items()}
        twin.is_shared = self.is_shared
        return twin

    @property
    def top_urgency(self) -> int:
        """The greatest urgency of a waiting job, parked or not."""
        counts = (enumerate(queue.classes_at) for queue in self._by_user.values())
        return max((urgency for each in counts for urgency, count in each if count), default=0)

    @property
    def users(self) -> list[str]:
        return [user for user, queue in self._by_user.items() if queue]

    def users_at(self, urgency: int) -> list[str]:
        return [user for user, queue in self._by_user.items() if queue.classes_at[urgency]]

    def of(self, job: Job) -> UserQueue:
        return self._by_user[job.attributes.user]

    def goes_before(self, job: Job, other: Job) -> bool:
        if job.urgency != other.urgency:
            return job.urgency > other.urgency
        if job.attributes.user == other.attributes.user:
            return job.id < other.id
        usage = self._fairshare.usage
        return (usage(job.attributes.user), job.id) < (usage(other.attributes.user), other.id)

    def add(self, job: Job) -> None:
        queue = self._by_user.get(job.attributes.user)
        if queue is None:
            self.is_shared |= bool(self._by_user)
            self._by_user = {user: queue for user, queue in self._by_user.items() if queue}
            queue = self._by_user[job.attributes.user] = UserQueue()
        queue.add(job)

    def remove(self, job: Job) -> None:
        self._by_user[job.attributes.user].remove(job)

    def first(self) -> Job | None:
        """Return the first job that is not parked."""
        best = None
        for queue in self._by_user.values():
            job = queue.first()
            if job and (best is None or self.goes_before(job, best)):
                best = job
        return best

    def unpark_all(self) -> None:
        for queue in self._by_user.values():
            queue.unpark_all()
