"""A job as the API shows it: its stored record, and while it waits, the reason as of now."""

from collections.abc import Iterator, Mapping

from skerry.jobspec import duration, hostlist, idset, jobid
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.waiting import why_still_running, why_waiting
from skerry.scheduler.daemon import confirmations
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import HOLD_URGENCY, JobState
from skerry.scheduler.model.parts import GpuUsage, Live
from skerry.scheduler.model.reason import Reason, ReasonCode
from skerry.scheduler.model.views.jobs import JobView, ProcessGpuView, ProcessView, UsageView
from skerry.scheduler.node.launch.output import StreamName, redirected_path
from skerry.scheduler.store.codec import JobRecord
from skerry.scheduler.store.store import Store

RUNNING = JobState.RUN, JobState.CLEANUP

# Other endings quote the job's command or its paths.
_PUBLIC_ENDINGS: set[ReasonCode] = {
    *("exit", "signal", "cancel", "timeout", "dependency", "group", "node_lost")
}


class JobViewer:
    """Makes the views of stored jobs. It changes nothing, and checks nobody's rights."""

    def __init__(
        self, table: JobTable, store: Store, running_unrecorded: Mapping[int, str]
    ) -> None:
        """`running_unrecorded` gives the node of each job that runs unknown to a restored store."""
        self._table, self._store, self._now = table, store, store.timebase.now
        self.running_unrecorded = running_unrecorded

    def view(self, job: JobRecord, *, is_own: bool = True) -> JobView:
        """Return the job as its owner or another sees it."""
        reason = self._reason(job)
        warnings = job.warnings + self._outages(job) if job.state in RUNNING else job.warnings
        has_paths = is_own and job.is_redirected
        return {
            **job.public,
            "reason": public_ending(reason) if reason and job.ending and not is_own else reason,
            "command": job.command if is_own else None,
            "warnings": warnings if is_own else [],
            "stdout_path": self.output_path(job, "stdout") if has_paths else None,
            "stderr_path": self.output_path(job, "stderr") if has_paths else None,
            "ports": job.ports if is_own else {},
        }

    def output_path(self, job: JobRecord, stream: StreamName) -> str | None:
        """Return the user's file that the stream goes to, or None if the daemon keeps it."""
        tasks = [entry["tasks"] for entry in job.public["placement"]]
        jobspec = self._store.jobspecs.get(job.jobspec_id)
        return redirected_path(jobspec, job.id, stream, job.uid, tasks)

    def _outages(self, job: JobRecord) -> list[str]:
        """Return a sentence for each cause for which nodes of a running job are down just now."""
        resources = self._table.top.scheduler.view.resources
        if not resources.down:
            return []
        names: dict[str, list[str]] = {}
        since: dict[str, float] = {}
        now = self._now()
        for entry in job.public["placement"]:
            rank = resources.cluster.rank_of(entry["node"])  # A nested job has ranks of its own.
            if rank is not None and (why := resources.down.get(rank)):
                names.setdefault(why, []).append(entry["node"])
                since[why] = min(since.get(why, now), resources.down_since.get(rank, now))
        return [
            f"its node{'s' * (len(down) > 1)} {hostlist.encode(down)} went down "
            f"{duration.describe(round(now - since[why]))} ago ({why})"
            for why, down in names.items()
        ]

    def _reason(self, job: JobRecord) -> Reason | None:
        if job.state in (JobState.SCHED, JobState.DEPEND):
            return self._why_waiting(job)
        owned = self._table.nested.get(job.id)
        is_waiting = owned and (owned.awaits_jobs or owned.awaited_on_end)
        if owned and is_waiting and not owned.is_closed and owned.jobs:
            return why_still_running(owned, self._table, self._now())
        if (ending := job.ending) and ending.get("restored"):
            why = f"{ending['message']}; {confirmations.describe(self._store.reader)}"
            return ending | {"message": f"{why}, and it may have ended well since"}
        return ending

    def _why_waiting(self, stored: JobRecord) -> Reason:
        job, trouble = self._table.active.get(stored.id), self._store.health.trouble
        if job is None or job.allocation is not None:  # The core is ahead of the store.
            return _store_failing(trouble or "the daemon cannot write to its state directory")
        is_held = job.urgency == HOLD_URGENCY
        is_idle = is_held and job.id not in self.running_unrecorded
        if is_idle and (other := confirmations.awaited_in_vain(self._store.reader, job)):
            reason = self._restored_dependency(jobid.encode(other))
        elif stored.unconfirmed is not None:
            reason = self._restored(job.id)
        elif trouble and job.state is JobState.SCHED and not is_held:
            return _store_failing(trouble)
        else:
            reason = why_waiting(job, self._table, self._now())
        return reason | {"message": f"{reason['message']}; also, {trouble}"} if trouble else reason

    def _restored_dependency(self, other: str) -> Reason:
        held = f"it is held: it depends on {other}, whose result is not known"
        since = confirmations.describe(self._store.reader)
        message = f"{held}, since {since}; release it by its id if it is still to run"
        return {"code": "restored", "job": other, "message": message}

    def _restored(self, job: int) -> Reason:
        held = f"it is held, since {confirmations.describe(self._store.reader)}"
        if node := self.running_unrecorded.get(job):
            message = f"{held}, and it is running on {node}"
            return {"code": "restored", "node": node, "message": message}
        advice = "an admin can confirm it with `skerry release`"
        return {"code": "restored", "message": f"{held}, and it may have run since; {advice}"}


def public_ending(reason: Reason) -> Reason:
    """Return as much of why a job ended as another user may see."""
    if reason["code"] in _PUBLIC_ENDINGS:
        return reason
    return {"code": reason["code"], "message": "only its owner or an admin may see why"}


def usage_so_far(stored: UsageView, parts: Mapping[PartKey, Live]) -> UsageView:
    """Return the stored usage, with that of the parts that still run added."""
    usage = stored.copy()
    if running := [live.usage for live in parts.values()]:
        seconds = (usage["cpu_seconds"] or 0) + sum(each.cpu_seconds for each in running)
        usage["cpu_seconds"] = round(seconds, 6)
        usage["peak_memory"] = max(usage["peak_memory"] or 0, *(u.peak_memory for u in running))
    if readings := [live.gpu_usage for live in parts.values() if live.gpu_usage]:
        usage["gpu_utilisation"], usage["peak_gpu_memory"] = GpuUsage.across(readings)
    return usage


def process_views(node: str, live: Live) -> Iterator[ProcessView]:
    """Yield a part's processes, and then its uses of GPUs that no known process accounts for."""
    uses: dict[int | None, list[ProcessGpuView]] = {}
    for pid, gpu, uuid, memory in live.gpu_uses or ():
        uses.setdefault(pid, []).append({"id": gpu, "uuid": uuid, "memory": memory})
    unmatched = uses.get(None, [])
    are_all_known = live.gpu_uses is not None and not unmatched
    for process in sorted(live.processes):
        yield {
            "node": node,
            "pid": process.pid,
            "command": process.command,
            "cpus": idset.encode(process.cpus),
            "gpus": uses.get(process.pid, [] if are_all_known else None),
        }
    for use in unmatched:
        yield {"node": node, "pid": None, "command": None, "cpus": None, "gpus": [use]}


def _store_failing(trouble: str) -> Reason:
    return {"code": "store_failing", "message": f"no job can start: {trouble}"}
