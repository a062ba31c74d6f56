"""Checking a submission against its instance, without holding up other requests."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import NO_TIME_LIMIT
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, Job, plain_job
from skerry.scheduler.model.submission import (
    JobFaultError,
    Submission,
    TooCostlyError,
    UnsatisfiableError,
)
from skerry.scheduler.node.launch.truncation import Collisions
from skerry.scheduler.queue import dependencies
from skerry.scheduler.queue.groups import joint_request
from skerry.scheduler.queue.rules import apply_queue_defaults

_MOST_SECONDS = 30.0
_STRETCH_SECONDS = 0.02


async def screen(
    submission: Submission, realm: Instance, ends_at: float, exists: Callable[[int], bool]
) -> tuple[Submission, bool]:
    """The submission as it is to be stored, and whether other work was let run meanwhile."""
    pace, jobspecs, rules = _Pace(), [], realm.scheduler.rules
    has_rules = bool(rules.queues or rules.user_caps)
    given = enrolled = checked = None
    collisions = Collisions()
    is_changed = has_dependencies = False
    for index, jobspec in enumerate(submission.jobspecs):
        if enrolled is None or jobspec is not given:
            if index and pace.is_due():
                await pace.give_way(index)
            given, enrolled = jobspec, as_taken(jobspec, realm, ends_at, index)
            if len(submission.jobspecs) > 1:
                collisions.add(index, enrolled)
            is_changed |= enrolled is not given
            has_dependencies |= bool(enrolled.dependencies)
            asked = enrolled.request, enrolled.duration, enrolled.queue, enrolled.grace
            if asked != checked:
                checked = asked
                if has_rules or enrolled.grace or realm.explainer.why_never(enrolled.request):
                    job = would_be(enrolled, submission.user.name, submission.parent)
                    if reason := realm.explainer.why_refused(job):
                        raise UnsatisfiableError(index, reason)
        jobspecs.append(enrolled)
    if is_changed:
        submission = submission._replace(jobspecs=jobspecs)
    if shared_files := collisions.among(len(jobspecs)):
        submission = submission._replace(shared_files=shared_files)
    if submission.together:
        _check_group(submission, realm)
    if has_dependencies:
        awaited = dependencies.resolve(submission, exists, set(realm.owners()))
        submission = submission._replace(dependencies=awaited)
    return submission, pace.spent > 0


def as_taken(jobspec: Jobspec, realm: Instance, ends_at: float, index: int = 0) -> Jobspec:
    """By an instance whose time is up then."""
    jobspec = apply_queue_defaults(jobspec, realm.scheduler.rules, index)
    if ends_at < inf and NO_TIME_LIMIT in jobspec.warnings:
        return jobspec._replace(warnings=tuple(w for w in jobspec.warnings if w != NO_TIME_LIMIT))
    return jobspec


def would_be(jobspec: Jobspec, user: str, parent: int) -> Job:
    """Enough of a job to ask questions about. It is newer than any."""
    terms = PLAIN_ATTRIBUTES._replace(
        user=user, name=jobspec.name, parent=parent, queue=jobspec.queue, grace=jobspec.grace
    )
    return plain_job(2**64, jobspec.request, jobspec.duration, 0.0, attributes=terms)


def check_partners(jobspecs: Sequence[Jobspec]) -> None:
    """That they may form a group."""
    for index, jobspec in enumerate(jobspecs):
        if jobspec.retry.times or jobspec.preemptible_after is not None:
            key = "retries" if jobspec.retry.times else "preemptible-after"
            message = "a job of a group cannot be queued again, since it would then start alone"
            raise JobFaultError(index, f"/attributes/system/{key}", message)
        if jobspec.queue != jobspecs[0].queue:
            message = "the jobs of a group must be in one queue"
            raise JobFaultError(index, "/attributes/system/queue", message)


def _check_group(submission: Submission, realm: Instance) -> None:
    assert submission.together, "it is no group"
    check_partners(jobspecs := submission.jobspecs)
    request = joint_request([jobspec.request for jobspec in jobspecs], submission.together)
    first = would_be(jobspecs[0], submission.user.name, submission.parent)
    if reason := realm.explainer.why_refused(replace(first, request=request)):
        raise UnsatisfiableError(None, reason)


class _Pace:
    def __init__(self) -> None:
        self.spent = 0.0  # before the present stretch
        self._began = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._began > _STRETCH_SECONDS

    async def give_way(self, checked: int) -> None:
        self.spent += time.monotonic() - self._began
        if self.spent > _MOST_SECONDS:
            raise TooCostlyError(
                f"checking that the first {checked:,} jobspecs can fit took all the time "
                "that one request may; send fewer at once"
            )
        await asyncio.sleep(0)
        self._began = time.monotonic()
