"""Dask's `adapt` for jobs of several workers, which come and go only together.

Dask's own counts workers. Wanting one, it starts a job of two, finds one too many, cancels the
job, and begins again. Nor does it replace such a job when it ends.
"""

from typing import Any

from distributed.deploy.adaptive import Adaptive


class WholeJobs(Adaptive):
    def __init__(self, cluster: Any, **options: Any) -> None:
        self._suffixes: list[str] = cluster.new_spec["group"]
        self._have_worked: set[str] = set()
        options.setdefault("worker_key", lambda worker: _job_of(worker.name))
        super().__init__(cluster, **options)

    async def safe_target(self) -> int:
        workers: int = await super().safe_target()
        return workers + -workers % len(self._suffixes)

    async def recommendations(self, target: int) -> Any:
        await self._forget_ended_jobs()
        advice = await super().recommendations(target)
        if advice["status"] == "down":
            spare = (len(self.plan) - target) // len(self._suffixes)
            jobs = sorted(set(map(_job_of, advice["workers"])))[:spare]
            advice["workers"] = [job + suffix for job in jobs for suffix in self._suffixes]
        return advice

    async def _forget_ended_jobs(self) -> None:
        """Dask then submits them again. One whose workers never came would only fail again."""
        jobs = self.cluster.workers
        active = {name for name, job in jobs.items() if not job.has_ended}
        ended = [jobs.pop(name) for name in self._have_worked - active if name in jobs]
        self._have_worked = active & self._have_worked.union(map(_job_of, self.observed))
        for job in ended:
            await job.close()


def _job_of(worker: object) -> str:
    return str(worker).rpartition("-")[0]
