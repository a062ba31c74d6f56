"""Between the core's jobs and the nodes' parts: launches and adoptions out, reports in."""

import asyncio
from collections.abc import Callable, Container, Sequence
from functools import partial
from math import inf

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import recovery
from skerry.scheduler.daemon.barriers import Barriers
from skerry.scheduler.daemon.job_tokens import JobTokens
from skerry.scheduler.daemon.output_files import ReasonLines, SharedFiles
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model import events
from skerry.scheduler.model.commands import HandOver, RecordAttempt, Start
from skerry.scheduler.model.job import Job, JobSnapshot, JobState
from skerry.scheduler.model.parts import GpuUsage, HeldGpus, Host, Launch, Notice, TimeLimit
from skerry.scheduler.node.launch.output import STREAMS
from skerry.scheduler.store.on_end import worst_result
from skerry.scheduler.store.store import Store

_LEAST_SECONDS = 0.001  # A limit of 0 would be none.
_SAME_MOMENT = 1.0  # seconds within which two warnings by one signal are one


class Launcher:
    """Makes a launch of each start, and events of the reports. `url` is the daemon's, for tasks."""

    def __init__(
        self, router: Router, table: JobTable, store: Store, tokens: JobTokens, url: str
    ) -> None:
        self._router, self._table, self._store = router, table, store
        self._jobspecs = store.jobspecs
        self._tokens, self._url, self._now = tokens, url, router.clock.wall
        self._barriers = Barriers(router.pass_barrier, self._now)
        self._shared_files = SharedFiles(router)
        self.reason_lines = ReasonLines(router, store.jobspecs, self._shared_files)
        self._redirected: dict[int, Launch] = {}  # the attempts that write to files
        self._emptying: set[asyncio.Task[None]] = set()  # of files that several jobs share

    async def open(
        self, post: Callable[[events.Event], None], jobs: Sequence[Job], restored: Container[int]
    ) -> None:
        """Take back the jobs that an earlier daemon left running.

        One that a backup has `restored` is never launched: it may have run, and been forgotten.
        """
        self._post, self._restored = post, restored
        self._shared_files.restore(jobs, restored)
        await self._router.open(self._on_report)
        on_nodes = jobs if self._table.runs_tasks else ()
        starts = [(job, self._table.start_of(job)) for job in on_nodes if job.open_ranks]
        launches = {job: self._launch_of(start) for job, start in starts if self._may_start(job)}
        unstarted = (launch for job, launch in launches.items() if not job.started)
        hostfiles = await self._router.reread_hostfiles(unstarted)
        for job, start in starts:
            self._adopt(job, start, launches.get(job), hostfiles.get(job.id))
        for successor in self._table.successions.successors.values():
            self._router.reclaim(successor.part)
        self._router.adopted()

    async def close(self) -> None:
        self._router.drop_staged()
        for task in self._emptying:
            task.cancel()
        await self.reason_lines.close()

    def launch(self, start: Start) -> None:
        job = start.job
        if len(job.open_ranks) > 1:
            self._barriers.expect(events.open_parts(job))
        launch = self._launch_of(start)
        self._follow_files(launch)
        if job.attributes.shared_files or job.id in self.reason_lines.unwritten:
            self._router.launch(launch, partial(self._prepare_files, job, launch))
        else:
            self._router.launch(launch)

    def hand_over(self, command: HandOver) -> None:
        self._follow_files(launch := self._launch_of(command.start))
        self._router.hand_over(launch, command.after)

    def retime(self, start: Start) -> None:
        """Give a running job's parts the time limit that it now has, and its warnings."""
        job, began = start.job, start.job.t_run or 0
        warnings = self._warnings_for(start, self._jobspecs.get(job.jobspec_id), began)
        for part in events.open_parts(job):
            self._router.set_limit(part, TimeLimit(_limit_of(job), warnings))

    def dismiss(self, part: events.PartKey, words: str) -> None:
        """Let the part of an instance's script end, with those words for its output."""
        self._router.pass_barrier(part, 0, {"words": words})

    def attempt_ends(self, attempt: RecordAttempt) -> None:
        self._barriers.drop(attempt.job)
        launch = self._redirected.pop(attempt.job, None)
        if job := self._table.active.get(attempt.job):
            self.reason_lines.attempt_ends(job.snapshot(), launch, attempt)

    def job_ends(self, job: JobSnapshot) -> None:
        self._barriers.drop(job.id)
        launch = self._redirected.pop(job.id, None)
        # After a backup's time, a job that counts as lost may well have completed.
        if job.reason and not (job.reason["code"] == "lost" and job.id in self._restored):
            self.reason_lines.job_ends(job, launch)
        if job.attributes.shared_files:
            self._shared_files.job_ends(job)

    async def _prepare_files(self, job: JobSnapshot, launch: Launch) -> Launch:
        """Ready the job's files, and return its launch as it is by then."""

        def running() -> Job | None:
            live = self._table.active.get(job.id)
            is_same = live and live.state is JobState.RUN and live.attempt == job.attempt
            return live if is_same else None

        await self.reason_lines.settled([job.id])
        task = asyncio.create_task(self._shared_files.prepare(job, launch, lambda: bool(running())))
        self._emptying.add(task)
        task.add_done_callback(self._emptying.discard)
        # A stop does not cut this short: a file must not be emptied after others have begun.
        await asyncio.shield(task)
        # Its times have moved on, and the clock may have stepped.
        return self._launch_of(self._table.start_of(live)) if (live := running()) else launch

    def _follow_files(self, launch: Launch) -> None:
        if launch.jobspec.shell.stdout.path or launch.jobspec.shell.stderr.path:
            self._redirected[launch.job] = launch

    def _on_report(self, report: events.Report) -> None:
        if isinstance(report, events.PartAtBarrier):
            if report.is_scripts_end:
                status = int(report.pairs["status"])
                self._post(events.ScriptEnded(report.part, self._now(), status))
                return
            job = self._table.active.get(report.part.job)
            if job and not job.uses_mpi and report.number >= 0:  # The others are for its ports.
                self._post(report)
        elif isinstance(report, events.PartReturned):
            self._redirected.pop(report.part.job, None)
        for event in self._barriers.on_report(report):
            self._post(event)

    def _may_start(self, job: Job) -> bool:
        is_due = job.state is JobState.RUN and job.id not in self._restored
        return is_due and not recovery.is_displaced(job, self._table)

    def _adopt(self, job: Job, start: Start, launch: Launch | None, hostfile: str | None) -> None:
        parts = events.open_parts(job)
        if launch:
            self._follow_files(launch)
        self._barriers.expect(parts)
        started = job.t_run if job.started else None
        self._router.adopt(parts, launch, hostfile, started, self._gpus_of(job, start))
        if job.state is JobState.CLEANUP:
            for part in parts:
                self._router.stop(part, self._table.halt_for(job))
        elif job.started and job.id not in self._restored:
            self.retime(start)  # The last daemon may have stored a change, and not sent it.

    def _gpus_of(self, job: Job, start: Start) -> dict[int, HeldGpus]:
        """Return the job's GPUs by rank. Its record names even one that is missing just now."""
        record = job.record or to_record(start.allocation, start.cluster)
        usage, seconds = job.usage or {}, self._now() - (job.t_run or 0)
        peak = usage.get("peak_gpu_memory")
        so_far = GpuUsage(usage.get("gpu_utilisation"), None if peak is None else int(peak))
        held = {}
        for names, grant in record["nodes"]:
            # A GPU that has no UUID is named by its id, and is not watched.
            whole = [str(name) for name in (*grant.get("gpus", ()), *grant.get("mig", ()))]
            shares = {str(name): size for name, size in grant.get("shares", ())}
            for rank in map(start.cluster.rank_of, names if whole or shares else ()):
                if rank is not None:
                    held[rank] = HeldGpus(whole, shares, so_far, seconds)
        return held

    def _launch_of(self, start: Start) -> Launch:
        job, allocation, nodes = start.job, start.allocation, start.cluster.nodes
        jobspec = self._jobspecs.get(job.jobspec_id)
        if (seconds := _limit_of(job)) != jobspec.duration:
            jobspec = jobspec._replace(duration=seconds)
        # An earlier attempt's last words must not be lost, nor other jobs'.
        appends = STREAMS if job.has_run else [file.stream for file in job.attributes.shared_files]
        may_warn = jobspec.shell.signal or start.stops[1:]
        hosts = [Host(nodes[one.rank].name, nodes[one.rank].inventory) for one in allocation.grants]
        return Launch(
            job=job.id,
            attempt=job.attempt,
            jobspec=jobspec,
            allocation=allocation,
            hosts=tuple(hosts),
            uid=job.uid,
            copy=job.copy,
            url=self._url,
            token=self._tokens.issue(job),
            warnings=self._warnings_for(start, jobspec, self._now()) if may_warn else (),
            appends=appends,
            owners=start.owners,
            variables=self._what_has_ended(job) if job.attributes.on_end_of else None,
        )

    def _what_has_ended(self, job: JobSnapshot) -> dict[str, str]:
        return {
            "SKERRY_ENDED_JOB": jobid.encode(job.attributes.on_end_of),
            "SKERRY_ENDED_RESULT": str(worst_result(self._store.database, job.id)),
        }

    def _warnings_for(self, start: Start, jobspec: Jobspec, began: float) -> list[Notice]:
        """Return the warning signals of the job and its instances, for its nodes to send."""
        warnings: list[Notice] = []
        for position, (jobspec_id, stopped_at) in enumerate(start.stops):
            is_own = not position
            asked = (jobspec if is_own else self._jobspecs.get(jobspec_id)).shell.signal
            if not asked:
                continue
            number, ahead = asked
            limit = (start.job.duration or inf) if is_own else inf
            due = min(limit, stopped_at - began) - ahead
            if due < inf and not any(
                number == other and abs(due - at) < _SAME_MOMENT for other, at, _ in warnings
            ):
                warnings.append(Notice(number, due, is_own))
        return warnings


def _limit_of(job: JobSnapshot) -> float:
    """Return for how long the job may run. With 0, the core stops it when its instance ends."""
    return min(job.duration, max(job.deadline - (job.t_run or 0), _LEAST_SECONDS))
