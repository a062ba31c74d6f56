"""The token that a job's tasks get. It is derived, so it is never stored, and ends with the job."""

import hmac
from collections.abc import Container, Mapping

from skerry.scheduler.model.job import Job, JobSnapshot
from skerry.scheduler.store.store import Store

JOB_TOKEN_PREFIX = "job."


class JobTokens:
    """Signs a job's id and attempt with the store's secret."""

    def __init__(self, store: Store, active: Mapping[int, Job], successors: Container[int]) -> None:
        # Copying a keyed HMAC spares each launch OpenSSL's search for the algorithm.
        self._keyed, self._active = hmac.new(store.job_secret, digestmod="sha256"), active
        self._successors = successors
        self.origin_of = store.reader.token_of  # the issued token that a job goes back to

    def issue(self, job: Job | JobSnapshot) -> str:
        return self._token_of(job.id, job.attempt)

    def holder(self, token: str) -> Job | None:
        """Return the job whose present attempt has this token."""
        job = self._named_in(token)
        return job if job and job.allocation and self._is_of(token, job, job.attempt) else None

    def is_early(self, token: str) -> bool:
        """Return whether it is the token of a successor whose start has yet to be heard of."""
        job = self._named_in(token) if token.startswith(JOB_TOKEN_PREFIX) else None
        return bool(job and job.id in self._successors and self._is_of(token, job, job.attempt + 1))

    def _token_of(self, job: int, attempt: int) -> str:
        signature = self._keyed.copy()
        signature.update(b"%d.%d" % (job, attempt))
        return f"{JOB_TOKEN_PREFIX}{job:016x}.{signature.hexdigest()}"

    def _is_of(self, token: str, job: Job, attempt: int) -> bool:
        return hmac.compare_digest(self._token_of(job.id, attempt).encode(), token.encode())

    def _named_in(self, token: str) -> Job | None:
        try:
            _, id_in_hex, _ = token.split(".")
            return self._active.get(int(id_in_hex, 16))
        except ValueError:
            return None
