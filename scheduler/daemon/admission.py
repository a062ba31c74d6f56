"""Checking a submission against its instance, without holding up other requests."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import NO_TIME_LIMIT
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import on_end, references
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.match.search import in_steps
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, SharedFile, Together, plain_job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.submission import (
    InstanceGoneError,
    JobFaultError,
    Submission,
    TooCostlyError,
    UnsatisfiableError,
    runs,
)
from skerry.scheduler.node.launch.output import Collisions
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
    instance = open_instance(table, submission.parent)
    time_slice = TimeSlice(budget=_MOST_SECONDS if len(submission.jobspecs) > 1 else inf)
    rules = instance.scheduler.view.rules
    has_rules = bool(rules.queues or rules.user_caps)
    has_defaults = bool(rules.queues) or rules.grace is not None
    jobspecs, checked = submission.jobspecs, set[Hashable]()
    collisions, has_dependencies, has_on_end = None, False, False
    for index, jobspec, copies in runs(jobspecs):
        if index and time_slice.is_over:
            await _pause(time_slice, index)
        if has_defaults or jobspec.queue is not None or jobspec.warnings:
            jobspec = with_defaults(jobspec, table, submission.parent, index)
            jobspecs[index : index + copies] = [jobspec] * copies
        if jobspec.shell.stdout.path or jobspec.shell.stderr.path:
            collisions = collisions or Collisions()
            collisions.add(index, jobspec, copies)
        has_dependencies |= bool(jobspec.dependencies)
        has_on_end |= bool(jobspec.on_end)
        # Equal requests are mostly one object, which `jobspecs` keeps. Hashing them is slow.
        asked: Hashable = id(jobspec.request)
        if is_ruled := has_rules or bool(jobspec.grace):
            asked = asked, jobspec.duration, jobspec.queue, jobspec.grace
        if asked not in checked:
            checked.add(asked)
            for _ in in_steps(partial(_check, submission, instance, jobspec, index, is_ruled)):
                await _pause(time_slice, index)
    if collisions:
        submission = submission._replace(shared_files=await _shared_files(collisions, time_slice))
    if submission.together:
        await _check_whole(submission, submission.together, instance, time_slice)
    if has_dependencies:
        submission = await _resolved(submission, instance, exists, time_slice)
    if has_on_end:
        submission = await _with_on_end(submission, table, time_slice)
    return submission, time_slice.has_paused


async def prepare_trial(submission: Submission, table: JobTable, exists: _Exists) -> Submission:
    """Return what `validate` would, but refuse only mistakes."""
    instance, jobspecs = open_instance(table, submission.parent), []
    time_slice = TimeSlice(budget=_MOST_SECONDS)
    for index, jobspec in enumerate(submission.jobspecs):
        if time_slice.is_over:
            await _pause(time_slice, index)
        jobspecs.append(with_defaults(jobspec, table, submission.parent, index))
        for _ in in_steps(partial(instance.explainer.why_never, jobspecs[-1].request)):
            await _pause(time_slice, index)  # The trial then finds the answer remembered.
    if submission.together:
        _check_group(jobspecs)
    next(on_end.awaited(submission), None)  # It refuses an array whose commands differ.
    return await _resolved(submission._replace(jobspecs=jobspecs), instance, exists, time_slice)


def with_defaults(jobspec: Jobspec, table: JobTable, owner: int, index: int = 0) -> Jobspec:
    """Return the jobspec with its queue's defaults, and with no warning that has become untrue."""
    rules = table.require_instance(owner).scheduler.view.rules
    jobspec = apply_queue_defaults(jobspec, rules, index)
    if NO_TIME_LIMIT in jobspec.warnings and table.end_of(owner) < inf:
        return jobspec._replace(warnings=tuple(w for w in jobspec.warnings if w != NO_TIME_LIMIT))
    return jobspec


def open_instance(table: JobTable, owner: int) -> Instance:
    """Return the job's instance, or raise InstanceGoneError if it takes no more jobs."""
    if (instance := table.require_instance(owner)).is_closed and owner:
        raise InstanceGoneError(f"the instance of {jobid.encode(owner)} is ending")
    return instance


async def _check_whole(
    submission: Submission, together: Together, instance: Instance, time_slice: TimeSlice
) -> None:
    _check_group(jobspecs := submission.jobspecs)
    request = joint_request([jobspec.request for jobspec in jobspecs], together)
    whole = jobspecs[0]._replace(request=request)
    for _ in in_steps(partial(_check, submission, instance, whole, None, is_ruled=True)):
        await _pause(time_slice, len(jobspecs))


async def _with_on_end(
    submission: Submission, table: JobTable, time_slice: TimeSlice
) -> Submission:
    jobspecs, parent, awaited = submission.jobspecs, submission.parent, list[range]()
    added, checked = list[Jobspec](), set[str | None]()
    for positions in on_end.awaited(submission):
        index = positions.start
        if time_slice.is_over:
            await _pause(time_slice, index)
        jobspec = with_defaults(on_end.jobspec_for(jobspecs[index], table, parent), table, parent)
        if jobspec.queue not in checked:
            checked.add(jobspec.queue)
            if reason := _why_refused(submission, open_instance(table, parent), jobspec):
                message = f"its on-end job can never run here: {reason['message']}"
                raise UnsatisfiableError(message, reason, index)
        added.append(jobspec)
        awaited.append(positions)
    jobspecs += added
    return submission._replace(on_end=awaited)


async def _shared_files(
    collisions: Collisions, time_slice: TimeSlice
) -> dict[int, tuple[SharedFile, ...]]:
    found: dict[int, tuple[SharedFile, ...]] = {}
    async for position, file in time_slice.paced(collisions.shared()):
        found[position] = (*found.get(position, ()), file)
    return found


async def _resolved(
    submission: Submission, instance: Instance, exists: _Exists, time_slice: TimeSlice
) -> Submission:
    awaited = await references.resolve(submission, exists, set(instance.owners()), time_slice)
    return submission._replace(dependencies=awaited)


def _check(
    submission: Submission, instance: Instance, jobspec: Jobspec, index: int | None, is_ruled: bool
) -> None:
    """Raise UnsatisfiableError if such a job can never run. With no index, it is a whole group."""
    if not is_ruled and not instance.explainer.why_never(jobspec.request):
        return
    if reason := _why_refused(submission, instance, jobspec):
        are_alike = submission.jobspecs[0] is submission.jobspecs[-1]
        which = "the job" if are_alike else f"the job at /jobspecs/{index}"
        message = f"{'the group' if index is None else which} can never run here"
        raise UnsatisfiableError(f"{message}: {reason['message']}", reason, index)


def _why_refused(submission: Submission, instance: Instance, jobspec: Jobspec) -> Reason | None:
    queue, grace = jobspec.queue, jobspec.grace
    attributes = PLAIN_ATTRIBUTES._replace(
        user=submission.user.name, parent=submission.parent, queue=queue, grace=grace
    )
    newest = plain_job(2**64, jobspec.request, jobspec.duration, 0.0, attributes=attributes)
    return instance.explainer.why_refused(newest)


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
