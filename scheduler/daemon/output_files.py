"""What the daemon does to users' output files, through errands to the nodes.

A file that several jobs of one submission name is emptied once, and then appended to. A job that
was ended, or never began, gets a line that says why. Only the core knows the reason for the whole
job, and some jobs never reach a node, so that line is sent after the end is on disk.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.model.commands import RecordAttempt
from skerry.scheduler.model.job import Job, JobSnapshot, Result, ending_of
from skerry.scheduler.model.parts import Launch, Lines
from skerry.scheduler.model.reason import Reason, ReasonCode
from skerry.scheduler.node.launch import output
from skerry.scheduler.store.jobspecs import JobspecCache

# A task that exits has had its own say, and a void attempt counts for nothing.
_WITHOUT_A_LINE: tuple[ReasonCode, ...] = ("exit", "node_unfit")
_VERBS = {Result.FAILED: "failed", Result.CANCELED: "was canceled", Result.TIMEOUT: "timed out"}
_WAIT_SECONDS = 3.0  # from a job's end, after which nobody waits for its file system
_CLOSING_SECONDS = 10.0
_JOBS_A_BATCH = 100  # Each may need its jobspec parsed.
_ERRANDS_A_USER = 8  # at once, since each is a process

_Errand = tuple[int | None, Lines]  # the rank of a node, and what is to be appended there


@dataclass(slots=True)
class _File:
    """A shared name. With a tag such as {{node.name}} it stands for several paths."""

    jobs: int  # those that have yet to end
    is_in_doubt: bool = False  # some may have written to it before a restart
    begun: set[str] = field(default_factory=set)
    # By path, why jobs ended before any began. Emptying it must not lose these lines.
    reasons: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class SharedFiles:
    """Empties each shared file before the first of its jobs begins to write there."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._files: dict[int, _File] = {}

    def restore(self, active: Iterable[Job], from_backup: Container[int]) -> None:
        """Take back the files after a restart. One is emptied only if none of its jobs has run."""
        left, untried = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        for job in active:
            for file in _files_of(job):
                left[file] += 1
                untried[file] += not job.attempt and job.id not in from_backup
        for (number, jobs), count in left.items():
            self._files[number] = _File(count, is_in_doubt=untried[number, jobs] < jobs)

    async def prepare(
        self, job: JobSnapshot, launch: Launch, still_runs: Callable[[], bool]
    ) -> None:
        """Return once no file that the job shares will be emptied any more."""
        for stream, number, jobs in job.attributes.shared_files:
            file = self._files.setdefault(number, _File(jobs))
            if file.is_in_doubt:
                continue
            by_rank = output.output_files(launch, [stream])
            async with file.lock:
                fresh = {r: new for r, paths in by_rank.items() if (new := paths - file.begun)}
                if not launch.jobspec.shell.append:
                    await self._empty(job, launch, fresh, file)
                if not still_runs():
                    return  # Its node may have been lost with the file as it was.
                file.begun.update(*fresh.values())

    def keep(self, job: JobSnapshot, paths: Sequence[str], line: str) -> None:
        """Remember a line that is about to be appended, lest emptying those files lose it."""
        for number, _ in _files_of(job):
            if (file := self._files.get(number)) and not file.is_in_doubt:
                for path in set(paths) - file.begun:
                    file.reasons[path].append(line)

    def job_ends(self, job: JobSnapshot) -> None:
        for number, jobs in _files_of(job):
            file = self._files.setdefault(number, _File(jobs))
            file.jobs -= 1
            if not file.jobs:
                del self._files[number]

    async def _empty(
        self, job: JobSnapshot, launch: Launch, by_rank: dict[int, set[str]], file: _File
    ) -> None:
        router = self._router
        await asyncio.gather(*(router.empty_files(r, job.uid, [*p]) for r, p in by_rank.items()))
        for rank, paths in by_rank.items():
            if files := [(path, file.reasons[path]) for path in paths & file.reasons.keys()]:
                lines = _blank_lines(job, launch.jobspec)._replace(files=files)
                await router.append_lines(rank, lines)


def _blank_lines(job: JobSnapshot, jobspec: Jobspec) -> Lines:
    """Return Lines with no file yet, whose new files are like those that the job would make."""
    return Lines(job.uid, job.attributes.user, jobspec.shell.group, jobspec.shell.umask, ())


def _files_of(job: Job | JobSnapshot) -> set[tuple[int, int]]:
    """Return each shared file's number and count of jobs, once even if both streams name it."""
    return {(file.number, file.jobs) for file in job.attributes.shared_files}


class _Entry(NamedTuple):
    job: JobSnapshot
    launch: Launch | None
    line: str
    due: float
    written: asyncio.Event


class ReasonLines:
    """Appends to jobs' files why they ended. Whoever waits for a job also waits for that."""

    def __init__(self, router: Router, jobspecs: JobspecCache, shared: SharedFiles) -> None:
        self._router, self._jobspecs, self._shared = router, jobspecs, shared
        self._loop = asyncio.get_running_loop()
        self.unwritten: dict[int, _Entry] = {}  # each job's latest
        self._queue: deque[_Entry] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._errand_limits: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_ERRANDS_A_USER)
        )

    def job_ends(self, job: JobSnapshot, launch: Launch | None) -> None:
        if job.reason and job.result:
            has_begun = job.has_started or ending_of(job.reason["code"]).may_have_run
            self._add(job, launch, _VERBS[job.result] if has_begun else "never began", job.reason)

    def attempt_ends(self, job: JobSnapshot, launch: Launch | None, attempt: RecordAttempt) -> None:
        self._add(job, launch, f"was queued again after attempt {attempt.attempt}", attempt.reason)

    async def settled(self, jobs: Iterable[int]) -> None:
        """Return when the jobs' lines are written, or overdue."""
        for job in jobs if self.unwritten else ():
            if (entry := self.unwritten.get(job)) and self._loop.time() < entry.due:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(entry.due):
                        await entry.written.wait()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                while self._queue or self._tasks:
                    await asyncio.sleep(0.01)
        self._queue.clear()
        for task in self._tasks:
            task.cancel()

    def _add(self, job: JobSnapshot, launch: Launch | None, verb: str, reason: Reason) -> None:
        is_wanted = reason["code"] not in _WITHOUT_A_LINE
        if not (is_wanted and (launch or self._jobspecs.is_redirected(job.jobspec_id))):
            return
        line = f"skerry: {jobid.encode(job.id)} {verb}: {reason['message']}"
        entry = _Entry(job, launch, line, self._loop.time() + _WAIT_SECONDS, asyncio.Event())
        self.unwritten[job.id] = entry
        if not self._queue:
            self._loop.call_soon(self._send_some)
        self._queue.append(entry)

    def _send_some(self) -> None:
        entries = [self._queue.popleft() for _ in range(min(len(self._queue), _JOBS_A_BATCH))]
        if self._queue:
            self._loop.call_soon(self._send_some)
        by_user: dict[int, list[_Entry]] = defaultdict(list)
        for entry in entries:
            by_user[entry.job.uid].append(entry)
        for own in by_user.values():
            errands: dict[_Errand, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for entry in own:
                for errand, paths in self._files_of(entry):
                    self._shared.keep(entry.job, paths, entry.line)
                    for path in paths:
                        errands[errand][path].append(entry.line)
            task = self._loop.create_task(self._send(own, errands))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _files_of(self, entry: _Entry) -> Iterator[tuple[_Errand, list[str]]]:
        """Yield the files that the job's errors go to. One that nodes share goes to the first."""
        job, launch = entry[:2]
        if not (launch or self._jobspecs.is_redirected(job.jobspec_id)):
            return  # It has been deleted since.
        jobspec = launch.jobspec if launch else self._jobspecs.get(job.jobspec_id)
        has_own_file = output.is_lasting(jobspec.shell.stderr.path)
        stream: output.StreamName = "stderr" if has_own_file else "stdout"
        by_rank = output.output_files(launch, [stream]) if launch else {}
        if not by_rank and (path := output.first_file(jobspec, job.id, stream)):
            yield (None, _blank_lines(job, jobspec)), [path]
        seen: set[str] = set()
        for rank, paths in by_rank.items():
            yield (rank, _blank_lines(job, jobspec)), list(paths - seen)
            seen |= paths

    async def _send(
        self, entries: list[_Entry], errands: dict[_Errand, dict[str, list[str]]]
    ) -> None:
        try:
            await asyncio.gather(*map(self._run, errands, errands.values()))
        finally:
            for entry in entries:
                entry.written.set()
                if self.unwritten.get(entry.job.id) is entry:
                    del self.unwritten[entry.job.id]

    async def _run(self, errand: _Errand, files: dict[str, list[str]]) -> None:
        rank, lines = errand
        async with self._errand_limits[lines.uid]:
            await self._router.append_lines(rank, lines._replace(files=list(files.items())))


async def replace_linked_output(adopted: set[int], active: Container[int], state: Path) -> None:
    """As adopted jobs end, replace the links that a move or a restore left as their kept output."""
    while adopted:
        await asyncio.sleep(1)
        if ended := {job for job in adopted if job not in active}:
            adopted -= ended
            await asyncio.to_thread(output.replace_links, ended, state)
