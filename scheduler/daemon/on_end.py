"""On-end jobs: the small jobs that run a command once another job, or a whole array, has ended.

They are added to the end of their jobs' submission, so one commit accepts all. But they are stored
as a submission of their own, and so have none of its tags, its urgency, its group or its key.
"""

from collections.abc import Iterator, Sequence
from math import inf

import orjson

from skerry.jobspec import stencil
from skerry.jobspec.builder import build
from skerry.jobspec.model import Jobspec
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.model.job import (
    AFTER_ARRAY,
    DEFAULT_URGENCY,
    PLAIN_ATTRIBUTES,
    Dependency,
    Job,
)
from skerry.scheduler.model.submission import JobFaultError, Submission, runs

_NAME = "on-end"
_SECONDS = 600.0  # enough for a slow mail server, and short enough to be backfilled
_SIMULATED_SECONDS = 1.0  # Where nothing is run, a job holds its core for all of its limit.


def awaited(submission: Submission) -> Iterator[range]:
    """Yield for each on-end job the positions of the jobs that it waits for."""
    jobspecs = submission.jobspecs
    if not submission.copies:
        yield from (range(at, at + 1) for at, jobspec in enumerate(jobspecs) if jobspec.on_end)
        return
    for index, jobspec, _ in runs(jobspecs):
        if jobspec.on_end != jobspecs[0].on_end:
            message = "it runs once for the whole array, so it must be the same for all its jobs"
            raise JobFaultError(index, "/attributes/system/on-end", message)
    yield range(len(jobspecs))


def jobspec_for(ended: Jobspec, table: JobTable, owner: int) -> Jobspec:
    """Return the jobspec of the on-end job of that one, which has its queue's defaults."""
    assert ended.on_end, "it has no on-end command"
    queue = table.require_instance(owner).scheduler.view.rules.queues.get(ended.queue or "")
    seconds = _SECONDS if table.runs_tasks else _SIMULATED_SECONDS
    if table.runs_tasks and table.end_of(owner) < inf:
        seconds = 0  # With a limit, it could not start shortly before the end of its instance.
    document = build(
        ["/bin/sh", "-c", ended.on_end],
        name=_NAME,
        duration=min(seconds, queue.limits.duration) if queue else seconds,
        queue=ended.queue,
        cwd=ended.cwd,
        scratch=ended.scratch,
        environment=ended.environment,
        login_environment=True,  # The environment of a container's job has no PATH.
        umask=ended.shell.umask,
        group=ended.shell.group,
    )
    return stencil.load(orjson.dumps(document))


def make_jobs(submission: Submission, first: int, now: float) -> Iterator[Job]:
    """Yield the on-end jobs of a submission whose first job has that id."""
    user, start = submission.user, len(submission.jobspecs) - len(submission.on_end)
    plain = PLAIN_ATTRIBUTES._replace(user=user.name, parent=submission.parent, depends=True)
    for position, positions in enumerate(submission.on_end, start):
        jobspec, ended = submission.jobspecs[position], first + positions.start
        yield Job(
            id=first + position,
            request=jobspec.request,
            duration=jobspec.duration,
            t_submit=now,
            urgency=_urgency(submission),
            uid=user.uid,
            copy=None,
            jobspec_id=first + position,
            exit_timeout=None,
            exit_on_error=False,
            t_logged=now,
            name=_NAME,
            attributes=plain._replace(queue=jobspec.queue, grace=jobspec.grace, on_end_of=ended),
            dependencies=[Dependency(AFTER_ARRAY if len(positions) > 1 else "afterany", ended)],
        )


def as_stored(
    submission: Submission, jobs: Sequence[Job]
) -> list[tuple[Submission, Sequence[Job]]]:
    """Return the submission with its own jobs, and then one for its on-end jobs, if it has any."""
    if not (count := len(submission.on_end)):
        return [(submission, jobs)]
    user, parent, token = submission.user, submission.parent, submission.token
    second = Submission([], user, _urgency(submission), parent=parent, token=token)
    return [(submission, jobs[:-count]), (second, jobs[-count:])]


def _urgency(submission: Submission) -> int:
    """Return an urgency that is not held, and does not wait behind a sweep of little urgency."""
    return max(submission.urgency, DEFAULT_URGENCY)
