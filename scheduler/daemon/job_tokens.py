"""The token that a job's tasks get. It is derived, so it is never stored, and ends with the job."""

import hmac
from collections.abc import Mapping

from skerry.scheduler.model.job import Job, JobSnapshot
from skerry.scheduler.store.store import Store

JOB_TOKEN_PREFIX = "job."


class JobTokens:
    """Signs a job's id and attempt with the store's secret."""

    def __init__(self, store: Store, active: Mapping[int, Job]) -> None:
        # Copying a keyed HMAC spares each launch OpenSSL's search for the algorithm.
        self._keyed, self._active = hmac.new(store.job_secret, digestmod="sha256"), active
        self.origin_of = store.reader.token_of  # the issued token that a job goes back to

    def issue(self, job: Job | JobSnapshot) -> str:
        signature = self._keyed.copy()
        signature.update(b"%d.%d" % (job.id, job.attempt))
        return f"{JOB_TOKEN_PREFIX}{job.id:016x}.{signature.hexdigest()}"

    def holder(self, token: str) -> Job | None:
        """Return the job whose present attempt has this token."""
        try:
            _, id_in_hex, _ = token.split(".")
            job = self._active.get(int(id_in_hex, 16))
        except ValueError:
            return None
        if job is None or job.allocation is None:
            return None
        return job if hmac.compare_digest(self.issue(job).encode(), token.encode()) else None
