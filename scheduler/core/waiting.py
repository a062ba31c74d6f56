"""Why a job of any instance waits. Asking changes nothing."""

from skerry.jobspec import jobid
from skerry.scheduler.core.instance import NestedInstance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.successions import Successor
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.why import rules, words

_OVER: Reason = {
    "code": "no_time_left",
    "message": "this allocation is over; it waits for the next",
}
_ENDING: Reason = {"code": "no_time_left", "message": "its instance is ending, and cancels it"}
_ARRIVING: Reason = {
    "code": "queued",
    "estimated_start": None,
    "message": "it came with many others, and is still to enter the queue",
}


def why_waiting(job: Job, table: JobTable, now: float) -> Reason:
    """Return the reason of a job that has no allocation."""
    is_arriving = job.id in table.arriving
    if is_arriving and (job.dependencies or job.attributes.together):
        return _ARRIVING
    if successor := table.successions.successors.get(job.id):
        return _why_on_its_node(successor, table)
    if job.state is JobState.DEPEND:
        dependencies = table.dependencies
        reason = rules.dependent(
            dependencies.unmet[job.id], dependencies.namesakes.oldest(job), now
        )
        if dependencies.is_verdict_due(job):
            message = "what it has waited for is over, and the jobs that waited are taken in turn"
            return reason | {"message": message}
        return reason
    owner = job.attributes.parent
    instance, reason = table.instance(owner), _ENDING if owner else _OVER
    if instance and not instance.is_closed:
        may_pass = instance.may_pass and not (is_arriving or instance.scheduler.is_scouting)
        reason = instance.explainer.why_waiting(job, now, may_pass=may_pass)
    return rules.with_last_attempt(reason, job)


def _why_on_its_node(successor: Successor, table: JobTable) -> Reason:
    succession = successor.succession
    node, holder = table.cluster.nodes[succession.rank].name, jobid.encode(succession.holder.id)
    message = f"it waits on {node} for the resources of {holder}, and of any short jobs in between"
    if succession.is_overdue:
        fate = "it ends" if successor.stop else "it goes on"
        message = f"it was sent ahead to {node}, which does not answer; {fate} once the node "
        message += "has said whether it has begun there, or is lost"
    reason = Reason(code="sent_ahead", message=message, node=node, held_by=[holder])
    return reason | {"estimated_start": None}


def why_still_running(instance: NestedInstance, table: JobTable, now: float) -> Reason:
    """Return the reason of an instance's owner, whose script has ended and left jobs behind."""
    left, running = len(instance.jobs), len(instance.scheduler.view.resources.held)
    message = f"its script has ended, and it waits for {words.quantity('job', left)}"
    if not running:  # The oldest is the likeliest to be what the others wait for.
        oldest = next(iter(instance.jobs.values()))
        why = why_waiting(oldest, table, now)["message"]
        message += f"; none runs, and {jobid.encode(oldest.id)} waits: {why}"
    return {"code": "awaiting_jobs", "jobs": left, "running": running, "message": message}
