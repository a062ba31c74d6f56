"""Trying a submission without making it."""

import time
from collections.abc import Callable

from skerry.scheduler.core.fit import FIRST_ID, Trial, try_together
from skerry.scheduler.daemon import admission, ingest
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Job, plain_job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.submission import Submission
from skerry.scheduler.queue import dependencies
from skerry.scheduler.queue.dependencies import jobs_among


def fit(daemon: Daemon, submission: Submission, pace: Callable[[int], None]) -> list[Trial]:
    """Raises what `Daemon.submit` would for a mistake in it. For `pace`, see `try_together`."""
    realm, now = daemon.open_realm(submission.parent), daemon.clock.now()
    ends_at, jobspecs = daemon.core.table.end_of(submission.parent), []
    for index, jobspec in enumerate(submission.jobspecs):
        pace(index)
        jobspecs.append(admission.as_taken(jobspec, realm, ends_at, index))
    submission = submission._replace(jobspecs=jobspecs)
    if submission.together:
        admission.check_partners(jobspecs)
    awaited = dependencies.resolve(submission, daemon.reader.has_job, set(realm.owners()))
    submission, jobs = submission._replace(dependencies=awaited), list[Job]()
    for id, jobspec in enumerate(jobspecs, FIRST_ID):
        job = plain_job(id, jobspec.request, jobspec.duration, now, submission.urgency)
        job.attributes = ingest.attributes_for(jobspec, submission, id, FIRST_ID)
        if id - FIRST_ID in awaited:
            job.dependencies = ingest.dependencies_of(submission, id, FIRST_ID)
        elif jobspec.dependencies:  # It is a copy of the one before.
            job.dependencies = jobs[-1].dependencies
        jobs.append(job)
    others = {job for listed in awaited.values() for job in jobs_among(listed) if job > 0}
    submitted = JobsSubmitted(jobs, daemon.outcomes(others))
    trials = try_together(daemon.core.table, submitted, now, pace, time.thread_time)
    if trouble := daemon.store.health.trouble:
        reason: Reason = {"code": "store_failing", "message": f"no job is accepted: {trouble}"}
    elif full := daemon.why_full(len(jobs)):
        reason = {"code": "queue_full", "message": full}
    else:
        return trials
    return [t if t.status == "unsatisfiable" else Trial("busy", reason=reason) for t in trials]
