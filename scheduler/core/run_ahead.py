"""Run-ahead: while jobs are very short, the next ones wait on the node, so that no core idles.

A *streak* is one user's run of short jobs that are all alike, at the front of an instance's queue.
During one, the first waiting jobs are handed over as *successors* to the grants that its jobs hold.
A successor stays in SCHED until its node says that it has begun, and only the node's word counts.
So it is never allocated in vain, and a job that is returned shows no trace of having been away.

The queue does not see successors. That is sound for as long as

- each goes before every job in the queue, and before any that a predecessor's end would release;
- a job like them is first in the queue, and so takes or reserves whatever they might; or else the
  queue is empty, and there is no room for them.

Whenever that fails, or anything bears on one of them or on its node, the whole streak is recalled.
A new one has few successors at first, so no more work is thrown away than run-ahead has saved.

A node that is lost takes with it the knowledge of which successors have begun. So only on the
daemon's own, whose journal lies beside the store, does a grant have more than one at a time.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from skerry.scheduler.core.agenda import Ticket
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.core.successions import Succession, Successor
from skerry.scheduler.core.transitions import Transitions
from skerry.scheduler.model import events
from skerry.scheduler.model.allocation import Restored
from skerry.scheduler.model.commands import HandOver, Recall
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import Job, JobState, Memo
from skerry.scheduler.queue.pending import PendingQueue

_SHORT_SECONDS = 0.04  # a little under the time for which a node lets a successor wait
_LEAST_STREAK = 8  # jobs
# The work that waits for a grant. It is made up when half is left, which lasts for a slow commit.
_QUEUED_SECONDS = 0.06
_GAP_SECONDS = 0.0005  # from one job's end to the next one's start
_MOST_BEHIND_ONE, _MOST_SUCCESSORS = 64, 1024
_MOST_GRANTS = 128  # With so many, the daemon is what holds jobs up, and its commits are shared.
_MOST_A_TICK = 192  # some 20 ms
_MOST_RIVALS = 8  # that are compared; one that has more dependants is followed by nothing
_STALE_SECONDS = 0.25  # without news, after which a node would have returned them if it could
_PAUSE_SECONDS = 0.1  # for which nothing starts in an instance that waits for its successors
# For which a request waits for them. By then none can begin any more, whether or not the node has
# heard of the recall: see the shepherd's SUCCESSOR_SECONDS.
ANSWER_SECONDS = 0.5
_LAST_SECONDS = 1.0  # of an instance, in which nothing is handed over

_Key = tuple[int, str]  # an instance, and a user


@dataclass(slots=True)
class _Streak:
    model: Job  # one of its jobs
    length: int = 0
    seconds: float = 0.0  # that its latest jobs have taken, on average
    successions: dict[Succession, None] = field(default_factory=dict)
    newest: Job | None = None  # the last that it has handed over
    # The job that had to stay in the queue, and that queue's length. Looking behind it again would
    # call for another pass, for ever.
    stand_in: tuple[int, int] | None = None


class RunAhead:
    """Hands successors over, follows what becomes of them, and recalls them.

    `deliver` gives the core a report that had been kept back.
    """

    def __init__(
        self,
        table: JobTable,
        outbox: Outbox,
        transitions: Transitions,
        deliver: Callable[[events.PartEvent], None],
    ) -> None:
        self.is_on = False
        self.own_ranks: Container[int] = ()  # the daemon's machine
        self.recalls = Ticket()  # open while a recall is neither answered nor overdue
        self._table, self._books, self._outbox = table, table.successions, outbox
        self._transitions, self._deliver = transitions, deliver
        self._streaks: dict[_Key, _Streak] = {}
        self._recalled: dict[Succession, float] = {}  # since when; inf until the next review
        self._paused: dict[int, float] = {}  # instances, until when
        self._next_look = inf  # for stale successions

    @property
    def next_due(self) -> float:
        answers = (since + ANSWER_SECONDS for since in self._recalled.values())
        return min((self._next_look, *answers, *self._paused.values()))

    def holds_up(self, owner: int) -> bool:
        """Return whether that instance must make no pass, lest a job pass those on the way back."""
        return owner in self._paused

    def can_wait(self, report: events.Event) -> bool:
        """Return whether a successor's report may wait for others, as its node has enough to do."""
        if not isinstance(report, events.PartStarted | events.PartBegan | events.PartEnded):
            return False
        if successor := self._books.successors.get(report.part.job):
            return not (successor.is_late or successor.succession.is_recalled)
        succession = self._books.of.get(report.part.job)
        if succession and succession.successors:
            return not succession.is_recalled
        return isinstance(report, events.PartStarted)

    def shift(self, by: float) -> None:
        self._next_look += by
        self._recalled = {each: since + by for each, since in self._recalled.items()}
        self._paused = {owner: until + by for owner, until in self._paused.items()}
        for succession in self._books.of.values():
            succession.t_heard += by
            succession.end = succession.end and replace(succession.end, at=succession.end.at + by)
        for successor in self._books.successors.values():
            successor.t_stop += by
            successor.changes = tuple(replace(one, at=one.at + by) for one in successor.changes)
            successor.reports = tuple(
                report if (at := _time_of(report)) is None else replace(report, at=at + by)
                for report in successor.reports
            )

    def restore(self, memos: Mapping[int, Memo], now: float) -> None:
        """Take back the successors of an earlier daemon, as recalled. They have been queued."""
        active = self._table.active
        for id, memo in memos.items():
            holder = active[id]
            for job_id, stop in memo.successors:
                # One from a backup is held like any other job, and its node knows nothing of it.
                if (job := active.get(job_id)) and not job.is_restored and holder.open_ranks:
                    succession = self._books.of.get(id) or self._open(holder, now)
                    self._table.scheduler_of(job).dequeue(job)
                    successor = self._add(succession, job)
                    successor.stop, successor.t_stop = stop, now
        for succession in list(self._books.of.values()):
            self._recall(succession)

    # Streaks

    def note_start(self, job: Job, now: float) -> bool:
        """Follow a job that a pass has started, and return whether the pass may go on."""
        streak = self._streaks.get(key := _key(job)) if self._streaks else None
        if not (streak and _are_alike(job, streak.model)):
            return True
        if job.attempt == 1 and _has_plain_grant(job) and len(self._books.of) < _MOST_GRANTS:
            streak.successions[self._open(job, now)] = None
        if not self._is_in_turn(streak):  # It was the last to stand in for the successors.
            self._end_streak(key)
            return False
        return True

    def note_end(self, job: Job, at: float) -> None:
        """Count a job whose part has ended, before it is concluded."""
        if not self.is_on:
            return
        seconds, key = at - (job.t_run or 0.0), _key(job)
        is_short = seconds < _SHORT_SECONDS and job.started and job.state is JobState.RUN
        streak = self._streaks.get(key)
        if streak and _are_alike(job, streak.model):
            streak.length = streak.length + 1 if is_short else 0
            streak.seconds += (min(seconds, _SHORT_SECONDS) - streak.seconds) / _LEAST_STREAK
        elif is_short and not streak and _is_plain(job) and _has_plain_grant(job):
            self._streaks[key] = _Streak(job, 1, seconds)

    def review(self, now: float) -> None:
        """Recall the streaks that are out of turn, and stop waiting for nodes that are silent."""
        books = self._books
        if now >= self._next_look:
            self._look_for_stale(now)
        if books.has_new_rivals:
            books.has_new_rivals = False
            self._compare_rivals()
        for key, streak in list(self._streaks.items()):
            if not self._is_in_turn(streak):
                self._end_streak(key)
        self.recall_disturbed()
        self._follow_recalls(now)

    def _is_in_turn(self, streak: _Streak) -> bool:
        instance = self._table.instance(streak.model.attributes.parent)
        if instance is None or instance.is_closed:
            return False
        followed = (each.holder for each in streak.successions if each.successors)
        if not ((newest := streak.newest) and (holder := next(followed, None))):
            return True
        with instance.scheduler.as_if_ended(holder) as queue:
            if first := queue.first_of_all():
                return _can_follow(first, newest) and queue.goes_before(newest, first)
        return not instance.scheduler.has_room_for(newest)

    def _look_for_stale(self, now: float) -> None:
        self._next_look = inf
        for succession in list(self._books.of.values()):
            if succession.is_recalled:
                continue
            if (due := succession.t_heard + _STALE_SECONDS) > now:
                self._next_look = min(self._next_look, due)
            elif succession.successors:
                self._books.disturbed.append(succession)
            else:
                self._close(succession)

    def _compare_rivals(self) -> None:
        for succession in self._books.of.values():
            if succession.is_recalled or not succession.successors:
                continue
            *earlier, last = succession.holder, *(s.job for s in succession.successors.values())
            with self._table.instance_of(last).scheduler.as_if_ended(succession.holder) as queue:
                succession.rival = None
                if not all(self._may_follow(succession, job, last, queue) for job in earlier):
                    self._books.disturbed.append(succession)

    def _may_follow(self, succession: Succession, last: Job, job: Job, queue: PendingQueue) -> bool:
        """Note the dependants of the last, and return whether the job goes before all so far."""
        if self._table.dependencies.unmet:
            dependants = self._table.dependencies.some_awaiting(last, _MOST_RIVALS)
            if dependants is None:
                return False
            for other in dependants:
                if succession.rival is None or queue.goes_before(other, succession.rival):
                    succession.rival = other
        return succession.rival is None or queue.goes_before(job, succession.rival)

    # Handing over

    def hand_over(self, now: float) -> None:
        """Make up the successions that run short. Passes must have been made, and reviewed."""
        budget = min(_MOST_A_TICK, _MOST_SUCCESSORS - len(self._books.successors))
        if len(self._books.of) >= _MOST_GRANTS:
            budget = 0
        for key, streak in list(self._streaks.items()):
            instance = self._table.instance(key[0])
            if not streak.successions or instance is None:
                del self._streaks[key]
            elif budget > 0 and streak.length >= _LEAST_STREAK and self._may_deal(streak, now):
                budget -= self._deal(streak, instance, budget, now)

    def _may_deal(self, streak: _Streak, now: float) -> bool:
        holder = next(iter(streak.successions)).holder
        instance = self._table.instance_of(holder)
        if not instance.may_pass or self.holds_up(holder.attributes.parent):
            return False
        # Grants change hands in no strict order.
        is_strict = not instance.scheduler.view.backfills
        return not is_strict and self._table.stopped_at(holder) > now + _LAST_SECONDS

    def _deal(self, streak: _Streak, instance: Instance, most: int, now: float) -> int:
        """Deal the first waiting jobs round the streak's grants. Return how many there were."""
        scheduler, dealt = instance.scheduler, 0
        timely = int(_QUEUED_SECONDS / (max(streak.seconds, 0.0) + _GAP_SECONDS))
        depth = min(timely, _MOST_BEHIND_ONE, max(streak.length // len(streak.successions), 1))
        depths = {
            each: depth if each.rank in self.own_ranks else 1
            for each in streak.successions
            if each.holder.state is JobState.RUN
        }
        hungry = {each: most for each, most in depths.items() if len(each.successors) < most}
        if not hungry:
            return 0
        fed: dict[Succession, list[Successor]] = {}
        with scheduler.as_if_ended(next(iter(hungry)).holder) as queue:
            job = queue.first_of_all()
            if not job or not _can_follow(job, streak.model):
                return 0
            if streak.stand_in == (job.id, scheduler.view.waiting):
                return 0
            for succession in _shortest_first(hungry):
                if not job or dealt == most:
                    break
                if not self._may_follow(succession, succession.last, job, queue):
                    continue
                scheduler.dequeue(job)
                first = queue.first_of_all()
                must_stay = not _can_follow(first, job) if first else scheduler.has_room_for(job)
                if must_stay:
                    scheduler.enqueue(job)
                    streak.stand_in = job.id, scheduler.view.waiting
                    break
                fed.setdefault(succession, []).append(self._add(succession, job))
                streak.newest, job, dealt = job, first, dealt + 1
        for succession, successors in fed.items():
            self._send(succession, successors, now)
        return dealt

    def _send(self, succession: Succession, new: list[Successor], now: float) -> None:
        holder, waiting = succession.holder, list(succession.successors.values())
        start, earlier = self._table.start_of(holder), waiting[: -len(new)]
        after = earlier[-1].part if earlier else PartKey(holder.id, holder.attempt, succession.rank)
        deadline, ranks = holder.deadline, start.job.open_ranks
        for successor in new:
            job, part = successor.job.snapshot(), successor.part
            job = replace(job, attempt=part.attempt, t_run=now, deadline=deadline, open_ranks=ranks)
            self._outbox.add(HandOver(replace(start, job=job), after))
            after = part
        for place, successor in enumerate(waiting):
            successor.is_late = place >= len(waiting) // 2
        self._outbox.record(holder)

    def _open(self, holder: Job, now: float) -> Succession:
        assert holder.open_ranks, f"job {holder.id} does not run"
        self._books.of[holder.id] = succession = Succession(holder, min(holder.open_ranks), now)
        self._next_look = min(self._next_look, now + _STALE_SECONDS)
        return succession

    def _add(self, succession: Succession, job: Job) -> Successor:
        successor = Successor(job, PartKey(job.id, job.attempt + 1, succession.rank), succession)
        self._books.successors[job.id] = succession.successors[job.id] = successor
        return successor

    def _close(self, succession: Succession) -> None:
        """Drop a succession that has no successors, unless that has been done."""
        self._books.of.pop(succession.holder.id, None)
        if streak := self._streaks.get(_key(succession.holder)):
            streak.successions.pop(succession, None)
        if self._recalled.pop(succession, None) is not None:
            self.recalls.open -= 1

    # Hearing from the nodes

    def takes(self, report: events.PartEvent) -> bool:
        """Take the report if it bears on a succession, and return whether it does."""
        if not self._books.of:
            return False
        part = report.part
        if (successor := self._books.successors.get(part.job)) and successor.part == part:
            succession = successor.succession
            if not isinstance(report, events.PartReturned):
                successor.reports += (report,)
            elif not successor.reports:
                self._return(successor)
        elif isinstance(report, events.PartEnded) and part.job in self._books.of:
            succession = self._books.of[part.job]
            if part[1:] != (succession.holder.attempt, succession.rank):
                return False
            succession.end = succession.end or report
        else:
            return False
        self._advance(succession)
        return True

    def _advance(self, succession: Succession) -> None:
        """Pass the grant on for as long as the holder has ended and the next has begun."""
        while end := succession.end:
            successor = next(iter(succession.successors.values()), None)
            if successor and not successor.reports:
                return
            holder, succession.end = succession.holder, None
            allocation, record = holder.allocation, holder.record
            assert allocation is not None, f"job {holder.id} has successors, but no grant"
            if successor is None:
                self._close(succession)
            self._deliver(end)
            if successor is None:
                return
            job = successor.job
            del self._books.of[holder.id], self._books.successors[job.id]
            del succession.successors[job.id]
            self._books.of[job.id], succession.holder = succession, job
            at = max(_time_of(successor.reports[0]) or -inf, holder.t_logged)
            job.record, succession.t_heard = record, at
            # Some of it may have been taken out of service, and so be free for nobody else.
            self._transitions.succeed(job, Restored(*allocation), succession.rank, at)
            self._catch_up(successor)
        if succession.is_recalled and not succession.successors:
            self._close(succession)

    def _catch_up(self, successor: Successor) -> None:
        """Let a new holder have what was kept back, but for its end."""
        for report in successor.reports:
            if isinstance(report, events.PartEnded):
                successor.succession.end = report
            else:
                self._deliver(report)
        if successor.stop:
            self._transitions.cancel(successor.job, successor.t_stop, *successor.stop)

    def _return(self, successor: Successor) -> None:
        job, succession = successor.job, successor.succession
        del self._books.successors[job.id], succession.successors[job.id]
        self._table.scheduler_of(job).enqueue(job)
        self._outbox.record(succession.holder)
        for change in successor.changes:
            self._transitions.change(job, change)
        if successor.stop:
            self._transitions.abort(job, successor.t_stop, *successor.stop)
        self._books.disturbed.append(succession)

    def take_back_unsent(self) -> None:
        """Return the successors whose handing over could not be stored, and recall the rest."""
        for job in self._outbox.drop_handovers():
            successor = self._books.successors[job]
            self._return(successor)
            self._advance(successor.succession)
        self.recall_from(None)

    def give_up(self, rank: int, at: float) -> Iterator[Job]:
        """Yield each holder on a lost node that has successors, which the caller must end.

        The successors that the node has not returned may have begun, so each gets its attempt.
        """
        self.recall_from(rank)
        for succession in [each for each in self._books.of.values() if each.rank == rank]:
            for successor in succession.successors.values():
                successor.reports = successor.reports or (events.PartBegan(successor.part, at),)
            self._advance(succession)
            while succession.successors:
                yield succession.holder

    # Recalling

    def recall_from(self, rank: int | None) -> None:
        """Recall the streaks that run on that node, or on any."""
        successions = self._books.of.values()
        self._books.disturbed += (each for each in successions if rank in (None, each.rank))
        self.recall_disturbed()

    def recall_disturbed(self) -> None:
        disturbed = self._books.disturbed
        while disturbed:
            succession = disturbed.pop()
            if not succession.is_recalled and (key := _key(succession.holder)) in self._streaks:
                self._end_streak(key)

    def _end_streak(self, key: _Key) -> None:
        for succession in self._streaks.pop(key).successions:
            self._recall(succession)

    def _recall(self, succession: Succession) -> None:
        succession.is_recalled = True
        if not succession.successors:
            self._close(succession)
            return
        self._recalled[succession] = inf
        self.recalls.open += 1
        for successor in succession.successors.values():
            self._outbox.add(Recall(successor.part))

    def _follow_recalls(self, now: float) -> None:
        self._paused.clear()
        for succession, since in list(self._recalled.items()):
            since = self._recalled[succession] = min(since, now)
            if now < since + _PAUSE_SECONDS:
                owner = succession.holder.attributes.parent
                self._paused[owner] = max(self._paused.get(owner, -inf), since + _PAUSE_SECONDS)
            elif now >= since + ANSWER_SECONDS:
                del self._recalled[succession]
                self.recalls.open -= 1
                succession.is_overdue = True
                for successor in succession.successors.values():
                    successor.changes = ()


def _shortest_first(depths: Mapping[Succession, int]) -> Iterator[Succession]:
    """Yield each once for every place that it has left, so that they grow evenly."""
    for place in range(min(len(each.successors) for each in depths), max(depths.values())):
        yield from [each for each, most in depths.items() if len(each.successors) == place < most]


def _key(job: Job) -> _Key:
    return job.attributes.parent, job.attributes.user


def _time_of(report: events.PartEvent) -> float | None:
    if isinstance(report, events.UntimedReport):
        return None
    return report.at


def _is_plain(job: Job) -> bool:
    """Return whether nothing but its place in the queue decides when such a job starts."""
    asked = job.attributes
    if asked.nested or asked.together or asked.shared_files or asked.preemptible_after is not None:
        return False
    # A retry that is due before the failure has been heard of would go before the successors.
    return not (asked.retry.times and asked.retry.delay < _STALE_SECONDS)


def _has_plain_grant(job: Job) -> bool:
    """Return whether the job runs on one node, with no GPU to check and no pool to lease."""
    if job.allocation is None or len(job.allocation.grants) != 1 or job.allocation.pools:
        return False
    (grant,) = job.allocation.grants
    return not (grant.gpus or grant.slices or grant.gpu_shares)


def _can_follow(job: Job, model: Job) -> bool:
    return not (job.attempt or job.is_restored) and _are_alike(job, model)


def _are_alike(job: Job, model: Job) -> bool:
    """Return whether one takes the other's place in every respect that the queue looks at."""
    if job.urgency != model.urgency or job.duration != model.duration:
        return False
    one, other = job.attributes, model.attributes
    if one is not other:
        capped_with = one.max_running and one.submission_id
        if (one.user, one.queue, one.grace) != (other.user, other.queue, other.grace):
            return False
        if capped_with != (other.max_running and other.submission_id) or not _is_plain(job):
            return False
    return job.request is model.request or job.request == model.request
