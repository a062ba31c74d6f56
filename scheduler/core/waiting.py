"""Why any job that has no allocation waits: for its dependencies, or in its instance's queue."""

import time
from itertools import islice

from skerry.jobspec import duration, hostlist, jobid
from skerry.scheduler.core.instance import NestedInstance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.model.job import HOLD_URGENCY, Dependency, Job, JobState
from skerry.scheduler.model.reason import Reason, ReasonCode, UnmetDependency
from skerry.scheduler.why import words

_DEPENDENCIES_NAMED = 3
_AWAITED = {
    "afterok": "to complete",
    "afternotok": "to end badly",
    "afterany": "to end",
    "afterstart": "to start",
    "afterexcept": "to end by an exception",
}


def why_waiting(job: Job, roster: JobTable, now: float, *, in_haste: bool = False) -> Reason:
    if job.state is JobState.DEPEND:
        return _why_dependent(job, roster, now)
    realm, setback = roster.instance(job.attributes.parent), job.setback
    if realm is None or realm.is_closed:
        reason: Reason = {
            "code": "no_time_left",
            "message": "this allocation is over; it waits for the next",
        }
    elif setback and setback.paused_until is not None and job.urgency != HOLD_URGENCY:
        retry = f"before retry {job.retried} of {job.attributes.retry.times}"
        why = "before it tries again" if job.is_void else retry
        reason = _backing_off("retry_delay", setback.paused_until, now, why)
    else:
        reason = realm.explainer.why_waiting(job, now, in_haste=in_haste)
        if reason["code"] == "starting" and setback and setback.wary_until is not None:
            why = f"for a node other than {hostlist.encode(setback.failed_on)}, where it has failed"
            reason = _backing_off("retry_elsewhere", setback.wary_until, now, why)
    if job.reason:
        message = f"{reason['message']}; {_last_attempt(job, job.reason)}"
        return reason | {"previous": job.reason["code"], "message": message}
    return reason


def why_still_running(
    nest: NestedInstance, roster: JobTable, now: float, *, in_haste: bool
) -> Reason:
    """For the owner of an instance whose script has ended."""
    left, running = len(nest.jobs), len(nest.scheduler.resources.held)
    message = f"its script has ended, and it waits for {words.quantity('job', left)}"
    if not running:  # The oldest is the likeliest to be what the others wait for.
        oldest = next(iter(nest.jobs.values()))
        why = why_waiting(oldest, roster, now, in_haste=in_haste)["message"]
        message += f"; none runs, and {jobid.encode(oldest.id)} waits: {why}"
    return {"code": "awaiting_jobs", "jobs": left, "running": running, "message": message}


def _backing_off(code: ReasonCode, until: float, now: float, why: str) -> Reason:
    message = f"it waits {_until(until, now)}, {why}"
    return {"code": code, "until": until, "estimated_start": None, "message": message}


def _until(moment: float, now: float) -> str:
    text = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment))
    return f"until {text}, which is in {duration.describe(max(round(moment - now), 1))}"


def _last_attempt(job: Job, ending: Reason) -> str:
    if job.is_void:
        what, why = f"could not start on {ending['node']}", ending["message"]
    else:
        what, why = "ended", ending["code"].replace("_", " ")
    return f"attempt {job.attempt} {what}, and it is queued again ({why})"


def _why_dependent(job: Job, roster: JobTable, now: float) -> Reason:
    unmet = roster.dependencies.unmet[job.id]
    named = [_describe(each, job, roster, now) for each in islice(unmet, _DEPENDENCIES_NAMED)]
    clauses = [clause for _, clause in named]
    if len(unmet) > len(named):
        clauses.append(f"for {len(unmet) - len(named):,} more")
    return {
        "code": "dependency",
        "waiting_for": [fields for fields, _ in named],
        "unmet": len(unmet),
        "estimated_start": None,
        "message": f"it waits {words.series(clauses)}",
    }


def _describe(
    dependency: Dependency, job: Job, roster: JobTable, now: float
) -> tuple[UnmetDependency, str]:
    scheme, value = dependency
    if scheme == "begin-time":
        return {"scheme": scheme, "time": value}, _until(value, now)
    if scheme == "singleton":
        other = jobid.encode(roster.dependencies.namesake_ahead_of(job))
        return {
            "scheme": scheme,
            "job": other,
        }, f"for {other}, of the same name, to end (singleton)"
    other = jobid.encode(int(value))
    return {"scheme": scheme, "job": other}, f"for {other} {_AWAITED[scheme]} ({scheme})"
