"""After a restore: keeping the jobs that it brought back from starting until an admin agrees.

Such a job is held like any other, by an urgency of 0. One that was running keeps its urgency
until it comes to wait again.
"""

import logging

from skerry.jobspec.workflow import JOB_SCHEMES
from skerry.scheduler.model.job import Job
from skerry.scheduler.store.health import RESTORED
from skerry.scheduler.store.reader import Reader

log = logging.getLogger(__name__)


def announce(reader: Reader, jobs: int) -> None:
    """Log how many jobs and tokens await confirmation, if any do."""
    tokens = reader.count_unconfirmed_tokens()
    if jobs or tokens:
        message = (
            "%s. Jobs may have run since, and tokens may have been revoked, so %d of its jobs may "
            "not start and %d of its tokens are off until an admin confirms them: see `skerry jobs "
            "--state unconfirmed --tree` and `skerry token list`, then use `skerry release` and "
            "`skerry token confirm`"
        )
        log.warning(message, describe(reader), jobs, tokens, extra={"event": "restored"})


def describe(reader: Reader) -> str:
    return f"the daemon's state was restored from {reader.setting(RESTORED)}"


def awaited_in_vain(reader: Reader, job: Job) -> int | None:
    """Return a job that this one depends on, and whose result the restore has lost."""
    if not reader.setting(RESTORED):
        return None
    awaited = [each for each in reader.dependencies(job.jobspec_id) if each.scheme in JOB_SCHEMES]
    outcomes = reader.outcomes({int(value) for _, value in awaited})
    for scheme, value in awaited:
        if (outcome := outcomes.get(int(value))) and outcome.leaves_open(scheme):
            return int(value)
    return None
