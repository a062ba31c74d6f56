"""A retry's way back: a pause, and then a preference for nodes on which the job has not failed.

A broken node fails its jobs at once, so in a busy cluster it is the only one with room. For a
while after its pause a job is therefore *wary*, and waits for another node rather than take it.
"""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from math import inf

from skerry.jobspec.idset import to_mask
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.job import Job, Setback
from skerry.scheduler.model.reason import Reason

# A pause doubles until it is this long, or this many times the first if that is longer.
_LONGEST_SECONDS, _MOST_GROWTH = 600.0, 16
_LONGEST_REFUSAL = 30.0  # seconds
_WARY_PAUSES = 3  # A job that fails by its own fault leaves a node idle for so many pauses.
_MOST_NODES = 1024  # that a job remembers
_STALE_ALARMS = 1024  # that are kept beyond one for each job


def note_failure(job: Job, retry: int, reason: Reason, nodes: Iterable[str], at: float) -> None:
    """Set a job back before its `retry`th retry, after an attempt on those nodes."""
    first = job.attributes.retry.delay
    pause = min(first * 2.0 ** min(retry - 1, 64), max(_LONGEST_SECONDS, first * _MOST_GROWTH))
    _set_back(job, [node] if (node := reason.get("node")) else nodes, at, pause)


def note_refusal(job: Job, attempt: int, reason: Reason, at: float) -> None:
    """Set a job back if the node that could not start it stays up, and would get it again."""
    if reason.get("node_is_up") and (node := reason["node"]):
        _set_back(job, [node], at, min(2.0 ** min(attempt - 1, 64), _LONGEST_REFUSAL))


def _set_back(job: Job, nodes: Iterable[str], at: float, pause: float) -> None:
    latest = dict.fromkeys(nodes)
    earlier = [node for node in job.setback.failed_on if node not in latest] if job.setback else []
    job.setback = Setback((*earlier, *latest)[-_MOST_NODES:])
    if pause:
        job.setback.paused_until = at + pause
        job.setback.wary_until = at + pause * (1 + _WARY_PAUSES)


def nodes_to_avoid(setback: Setback, cluster: Cluster) -> Iterator[int]:
    """Yield masks of ranks: all on which the job has failed, and then ever fewer of the latest."""
    ranks = [rank for rank in map(cluster.rank_of, setback.failed_on) if rank is not None]
    while ranks:
        yield to_mask(ranks)
        ranks = ranks[(len(ranks) + 1) // 2 :]


class Backoff:
    """The waiting jobs that are paused or wary, by when that ends."""

    def __init__(self) -> None:
        # Times are kept less the clock's steps, so that a step moves none of them.
        self._stepped = 0.0
        self._jobs: dict[int, tuple[float, Job]] = {}
        self._alarms: list[tuple[float, int]] = []  # a heap of (time, job id), with stale ones

    @property
    def next_alarm(self) -> float:
        job = self._first()
        moment = _alarm_of(job) if job else None
        return inf if moment is None else moment

    def add(self, job: Job) -> None:
        if (moment := _alarm_of(job)) is not None:
            self._jobs[job.id] = moment - self._stepped, job
            heappush(self._alarms, (moment - self._stepped, job.id))

    def discard(self, job: Job) -> None:
        self._jobs.pop(job.id, None)
        if len(self._alarms) > 2 * len(self._jobs) + _STALE_ALARMS:
            self._alarms = [(moment, id) for id, (moment, _) in self._jobs.items()]
            heapify(self._alarms)

    def shift(self, by: float) -> None:
        self._stepped += by

    def due(self, now: float) -> Job | None:
        """Return a job whose pause or wariness is over, if there is one."""
        return self._first() if self._alarms and self.next_alarm <= now else None

    def _first(self) -> Job | None:
        while self._alarms:
            moment, id = self._alarms[0]
            if id in self._jobs and self._jobs[id][0] == moment:
                return self._jobs[id][1]
            heappop(self._alarms)
        return None


def _alarm_of(job: Job) -> float | None:
    if (setback := job.setback) is None:
        return None
    return setback.wary_until if setback.paused_until is None else setback.paused_until
