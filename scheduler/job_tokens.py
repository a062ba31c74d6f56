"""The token that a job's tasks get. It is derived, so it is never stored, and ends with the job."""

import hmac
from collections.abc import Mapping
from functools import lru_cache

from skerry.scheduler.job import Job
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.submission import User

JOB_TOKEN_PREFIX = "job."


class JobTokens:
    def __init__(self, reader: Reader, active: Mapping[int, Job]) -> None:
        self._reader = reader
        self._secret: bytes = reader.setting("job_secret")
        self._active = active
        self._user_of = lru_cache(maxsize=4096)(self._stored_user)

    def issue(self, job: Job) -> str:
        signature = hmac.digest(self._secret, b"%d.%d" % (job.id, job.attempt), "sha256")
        return f"{JOB_TOKEN_PREFIX}{job.id:016x}.{signature.hex()}"

    def holder(self, token: str) -> User | None:
        try:
            _, id_in_hex, _ = token.split(".")
            job = self._active.get(int(id_in_hex, 16))
        except ValueError:
            return None
        if job and job.attempt and hmac.compare_digest(self.issue(job).encode(), token.encode()):
            return self._user_of(job.id)
        return None

    def _stored_user(self, job: int) -> User | None:
        row = self._reader.job(job)
        return User(row["user"], row["uid"]) if row else None
