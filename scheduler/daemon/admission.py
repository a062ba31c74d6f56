"""Checking a submission against its instance, without holding up other requests."""

from collections.abc import Callable, Sequence
from math import inf

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import NO_TIME_LIMIT
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, plain_job
from skerry.scheduler.model.submission import (
    InstanceGoneError,
    JobFaultError,
    Submission,
    TooCostlyError,
    UnsatisfiableError,
)
from skerry.scheduler.node.launch.output import Collisions
from skerry.scheduler.queue import dependencies
from skerry.scheduler.queue.groups import joint_request
from skerry.scheduler.queue.rules import apply_queue_defaults

_MOST_SECONDS = 30.0  # of CPU, for one submission
_Exists = Callable[[int], bool]  # whether the store has a job of this id


async def validate(
    submission: Submission, table: JobTable, exists: _Exists
) -> tuple[Submission, bool]:
    """Return the submission as it is to be stored, and whether other work was let run meanwhile.

    Raise UnsatisfiableError if a job could never run in its instance.
    """
    instance = _open_instance(table, submission.parent)
    time_slice, jobspecs, rules = TimeSlice(budget=_MOST_SECONDS), [], instance.scheduler.view.rules
    has_rules = bool(rules.queues or rules.user_caps)
    given = taken = checked = None
    collisions = Collisions()
    is_changed = has_dependencies = False
    for index, jobspec in enumerate(submission.jobspecs):
        if taken is None or jobspec is not given:
            if index and time_slice.is_over:
                await _pause(time_slice, index)
            given, taken = jobspec, with_defaults(jobspec, table, submission.parent, index)
            if len(submission.jobspecs) > 1:
                collisions.add(index, taken)
            is_changed |= taken is not given
            has_dependencies |= bool(taken.dependencies)
            asked = taken.request, taken.duration, taken.queue, taken.grace
            if asked != checked:
                checked = asked
                if has_rules or taken.grace or instance.explainer.why_never(taken.request):
                    _check_satisfiable(submission, instance, taken, index)
        jobspecs.append(taken)
    if is_changed:
        submission = submission._replace(jobspecs=jobspecs)
    if len(jobspecs) > 1 and (shared_files := collisions.among(len(jobspecs))):
        submission = submission._replace(shared_files=shared_files)
    if submission.together:
        _check_group(jobspecs)
        request = joint_request([jobspec.request for jobspec in jobspecs], submission.together)
        _check_satisfiable(submission, instance, jobspecs[0]._replace(request=request), None)
    if has_dependencies:
        submission = _resolved(submission, instance, exists)
    return submission, time_slice.has_paused


async def prepare_trial(submission: Submission, table: JobTable, exists: _Exists) -> Submission:
    """Return what `validate` would, but refuse only mistakes."""
    instance, jobspecs = _open_instance(table, submission.parent), []
    time_slice = TimeSlice(budget=_MOST_SECONDS)
    for index, jobspec in enumerate(submission.jobspecs):
        if time_slice.is_over:
            await _pause(time_slice, index)
        jobspecs.append(with_defaults(jobspec, table, submission.parent, index))
    if submission.together:
        _check_group(jobspecs)
    return _resolved(submission._replace(jobspecs=jobspecs), instance, exists)


def with_defaults(jobspec: Jobspec, table: JobTable, owner: int, index: int = 0) -> Jobspec:
    """Return the jobspec with its queue's defaults, and with no warning that has become untrue."""
    rules = table.require_instance(owner).scheduler.view.rules
    jobspec = apply_queue_defaults(jobspec, rules, index)
    if NO_TIME_LIMIT in jobspec.warnings and table.end_of(owner) < inf:
        return jobspec._replace(warnings=tuple(w for w in jobspec.warnings if w != NO_TIME_LIMIT))
    return jobspec


def _open_instance(table: JobTable, owner: int) -> Instance:
    if (instance := table.require_instance(owner)).is_closed and owner:
        raise InstanceGoneError(f"the instance of {jobid.encode(owner)} is ending")
    return instance


def _resolved(submission: Submission, instance: Instance, exists: _Exists) -> Submission:
    awaited = dependencies.resolve(submission, exists, set(instance.owners()))
    return submission._replace(dependencies=awaited)


def _check_satisfiable(
    submission: Submission, instance: Instance, jobspec: Jobspec, index: int | None
) -> None:
    """Raise UnsatisfiableError if such a job can never run. With no index, it is a whole group."""
    queue, grace = jobspec.queue, jobspec.grace
    attributes = PLAIN_ATTRIBUTES._replace(
        user=submission.user.name, parent=submission.parent, queue=queue, grace=grace
    )
    newest = plain_job(2**64, jobspec.request, jobspec.duration, 0.0, attributes=attributes)
    if reason := instance.explainer.why_refused(newest):
        are_alike = submission.jobspecs[0] is submission.jobspecs[-1]
        which = "the job" if are_alike else f"the job at /jobspecs/{index}"
        message = f"{'the group' if index is None else which} can never run here"
        raise UnsatisfiableError(f"{message}: {reason['message']}", reason, index)


def _check_group(jobspecs: Sequence[Jobspec]) -> None:
    """Raise JobFaultError unless these jobs may form a group."""
    for index, jobspec in enumerate(jobspecs):
        if jobspec.retry.times or jobspec.preemptible_after is not None:
            key = "retries" if jobspec.retry.times else "preemptible-after"
            message = "a job of a group cannot be queued again, since it would then start alone"
            raise JobFaultError(index, f"/attributes/system/{key}", message)
        if jobspec.queue != jobspecs[0].queue:
            message = "the jobs of a group must be in one queue"
            raise JobFaultError(index, "/attributes/system/queue", message)


async def _pause(time_slice: TimeSlice, checked: int) -> None:
    if time_slice.is_exhausted:
        raise TooCostlyError(
            f"checking that the first {checked:,} jobspecs can fit took all the time "
            "that one request may; send fewer at once"
        )
    await time_slice.pause()
