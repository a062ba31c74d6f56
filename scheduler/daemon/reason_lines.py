"""The line in a job's output file that says why the job was ended, or never began.

Only the core knows the reason for the whole job, and some jobs never reach a node. So the line is
sent after the end is on disk. Whoever waits for the job also waits, briefly, for that.
"""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.scheduler.daemon.shared_files import SharedFiles, no_lines
from skerry.scheduler.model.commands import RecordAttempt
from skerry.scheduler.model.job import UNHEARD, Job, Result
from skerry.scheduler.model.parts import Launch, Lines, Runner
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.node.launch.output import StreamName, first_file, is_lasting
from skerry.scheduler.node.launch.plan import output_files
from skerry.scheduler.store.jobspecs import JobspecCache

# A task that exits has had its own say, and a void attempt counts for nothing.
_UNTOLD = ("exit", "node_unfit")
_VERBS = {Result.FAILED: "failed", Result.CANCELED: "was canceled", Result.TIMEOUT: "timed out"}
_PATIENCE = 3.0  # seconds from a job's end, after which nobody waits for its file system
_CLOSING_SECONDS = 10.0
_JOBS_A_SLICE = 100  # Each may need its jobspec parsed.
_ERRANDS_A_USER = 8  # at once, since each is a process


class _Entry(NamedTuple):
    job: Job
    launch: Launch | None
    line: str
    due: float
    written: asyncio.Event


class _Errand(NamedTuple):
    rank: int | None
    writer: Lines


class ReasonLines:
    def __init__(self, runner: Runner, shelf: JobspecCache, shared: SharedFiles) -> None:
        self._runner, self._shelf, self._shared = runner, shelf, shared
        self._loop = asyncio.get_running_loop()
        self.unwritten: dict[int, _Entry] = {}  # each job's latest
        self._queue: deque[_Entry] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_ERRANDS_A_USER)
        )

    def job_ends(self, job: Job, launch: Launch | None) -> None:
        if job.reason and job.result:
            has_begun = job.has_started or job.reason["code"] in UNHEARD
            self._add(job, launch, _VERBS[job.result] if has_begun else "never began", job.reason)

    def attempt_ends(self, job: Job, launch: Launch | None, attempt: RecordAttempt) -> None:
        self._add(job, launch, f"was queued again after attempt {attempt.attempt}", attempt.reason)

    async def settled(self, jobs: Iterable[int]) -> None:
        """Returns when their lines are written, or overdue."""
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

    def _add(self, job: Job, launch: Launch | None, verb: str, reason: Reason) -> None:
        if reason["code"] in _UNTOLD or not (launch or self._shelf.is_redirected(job.jobspec_id)):
            return
        line = f"skerry: {jobid.encode(job.id)} {verb}: {reason['message']}"
        entry = _Entry(job, launch, line, self._loop.time() + _PATIENCE, asyncio.Event())
        self.unwritten[job.id] = entry
        if not self._queue:
            self._loop.call_soon(self._send_some)
        self._queue.append(entry)

    def _send_some(self) -> None:
        entries = [self._queue.popleft() for _ in range(min(len(self._queue), _JOBS_A_SLICE))]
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
        """Where errors go. A file that several nodes name is left to the first."""
        job, launch = entry[:2]
        if not (launch or self._shelf.is_redirected(job.jobspec_id)):  # It has been deleted since.
            return
        jobspec = launch.jobspec if launch else self._shelf.get(job.jobspec_id)
        stream: StreamName = "stderr" if is_lasting(jobspec.shell.stderr.path) else "stdout"
        by_rank = output_files(launch, [stream]) if launch else {}
        if not by_rank and (path := first_file(jobspec, job.id, stream)):
            yield _Errand(None, no_lines(job, jobspec)), [path]
        seen: set[str] = set()
        for rank, paths in by_rank.items():
            yield _Errand(rank, no_lines(job, jobspec)), list(paths - seen)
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
        rank, writer = errand
        async with self._turns[writer.uid]:
            await self._runner.append_lines(rank, writer._replace(files=list(files.items())))
