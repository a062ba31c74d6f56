"""The public client: the calls that a workflow needs, with typed results."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

from skerry.api.client import rest, results
from skerry.api.client.results import Event, Job, Resources, Status
from skerry.api.submit import submitter
from skerry.api.text import printable
from skerry.api.text.job_warnings import JobWarnings
from skerry.jobspec.build import several

Jobspec = Mapping[str, Any]  # from `build`, the short form, or any jobspec as Flux writes it
OneJob = str | Job | Status
Jobs = OneJob | Iterable[OneJob]
Stream = Literal["stdout", "stderr"]

# Not by `warnings.warn`, which may be set to raise, and the jobs' ids would then be lost.
logged = JobWarnings(lambda warning: logging.getLogger("skerry").warning("%s", printable(warning)))


class Events:
    """An iterator and a context manager. One thread iterates; any thread may close it."""

    def __init__(self, stream: rest.EventStream) -> None:
        self._stream = stream

    @property
    def cursor(self) -> str:
        """Pass it as `since` to go on after the last event that this one gave."""
        return self._stream.cursor

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return results.to_event(next(self._stream))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stream.close()


class Client:
    """A daemon: the one at `url` or SKERRY_URL, else this machine's. Threads may share a client.

    The daemon must be there at first. From then on, every call waits up to `patience` seconds for
    it to come back, and no job is submitted twice. `instance` names a job whose nested instance
    is meant.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        instance: OneJob | None = None,
        patience: float = 600,
    ) -> None:
        owner = None if instance is None else _id(instance)
        self._rest = rest.RestClient(url, token, instance=owner, patience=patience)
        self._rest.whoami()

    def submit(
        self,
        jobspec: Jobspec,
        *,
        urgency: int | None = None,
        tags: Iterable[str] = (),
        key: str | None = None,
    ) -> Job:
        """Returns once the job is on disk. A second submission with one `key` gives the first."""
        reply = self._rest.submit(_as_json(jobspec), urgency, several(tags), key)
        logged.of_submission(reply)
        return results.to_job(reply)

    def submit_many(
        self,
        jobspecs: Iterable[Jobspec],
        *,
        together: bool | Literal["same-node"] = False,
        max_running: int | None = None,
        urgency: int | None = None,
        tags: Iterable[str] = (),
        key: str | None = None,
    ) -> list[str]:
        """The ids of all, or else none is submitted. With `together`, they start as one.

        For a graph, let a dependency's value be "#NAME" or "#POSITION" of jobs in this call.
        """
        carried = submitter.shell_options()
        bulk = {"jobspecs": [_as_json(each, carried) for each in jobspecs]}
        if not bulk["jobspecs"]:
            return []
        return self._submit_bulk(bulk, together, max_running, urgency, tags, key)

    def submit_copies(
        self,
        jobspec: Jobspec,
        copies: int,
        *,
        together: bool | Literal["same-node"] = False,
        max_running: int | None = None,
        urgency: int | None = None,
        tags: Iterable[str] = (),
        key: str | None = None,
    ) -> list[str]:
        """As `submit_many`. Each copy finds its number, from 0, in SKERRY_JOB_CC."""
        if copies == 0:
            return []
        bulk = {"jobspec": _as_json(jobspec), "copies": copies}
        return self._submit_bulk(bulk, together, max_running, urgency, tags, key)

    def job(self, job: OneJob) -> Job:
        return results.to_job(self._rest.job(_id(job)))

    def jobs(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        tag: str | None = None,
        user: str | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """Newest first. `state` may also be "pending", "running" or "active"."""
        page = self._rest.jobs(limit, state=state, name=name, tag=tag, user=user)
        return [results.to_job(job) for job in page["jobs"]]

    def status(self, jobs: Jobs | None = None, *, tag: str | None = None) -> dict[str, Status]:
        """Of these jobs, or of yours with that tag, by id."""
        return results.to_statuses(self._rest.status_many(_ids(jobs, tag), tag=tag))

    def wait(self, job: OneJob, *, timeout: float | None = None) -> Job:
        """The job once it has ended, well or badly. Raises TimeoutError after `timeout` seconds."""
        with _waiting(timeout) as seconds:
            seen = results.to_job(self._rest.wait(_id(job), seconds))
        logged.of_jobs([seen.raw])
        if seen.state != "INACTIVE":
            why = f": {seen.reason}" if seen.reason else ""
            raise TimeoutError(f"job {seen.id} is still in {seen.state} after {timeout} s{why}")
        self._rest.reap([seen.raw])
        return seen

    def wait_all(
        self, jobs: Jobs | None = None, *, tag: str | None = None, timeout: float | None = None
    ) -> dict[str, Status]:
        """As `status`, once all have ended; those that are given the tag meanwhile too."""
        return self._wait_many(_ids(jobs, tag), tag, "all", timeout)

    def wait_any(
        self, jobs: Jobs | None = None, *, tag: str | None = None, timeout: float | None = None
    ) -> dict[str, Status]:
        """As `status`, once at least one has ended."""
        return self._wait_many(_ids(jobs, tag), tag, "any", timeout)

    def cancel(self, jobs: Jobs | None = None, *, tag: str | None = None) -> dict[str, Status]:
        """As `status`, once they are canceled. Those that ran may take a moment longer to end."""
        return results.to_statuses(self._rest.cancel_many(_ids(jobs, tag), tag=tag))

    def acknowledge(self, job: OneJob) -> Job:
        """Keeps an ended job from failing its instance's script, or a `wait --all` there."""
        return results.to_job(self._rest.acknowledge(_id(job)))

    def hold(self, job: OneJob) -> Job:
        return results.to_job(self._rest.hold(_id(job)))

    def release(self, job: OneJob) -> Job:
        return results.to_job(self._rest.release(_id(job)))

    def update(
        self, job: OneJob, *, urgency: int | None = None, duration: float | None = None
    ) -> Job:
        """Changes a waiting job's urgency, or its time limit in seconds."""
        return results.to_job(self._rest.update(_id(job), urgency, duration))

    def logs(self, job: OneJob, stream: Stream = "stdout") -> bytes:
        """What the job has written so far."""
        return b"".join(self._rest.output(_id(job), _stream(stream)))

    def follow_logs(self, job: OneJob, stream: Stream = "stdout") -> Iterator[bytes]:
        """All that it writes, in pieces as they come, until it has ended."""
        return self._rest.output(_id(job), _stream(stream), follow=True)

    def events(
        self,
        *,
        since: str = "now",
        jobs: Jobs | None = None,
        tag: str | None = None,
        user: str | None = None,
        names: Iterable[str] = (),
        tree: bool = False,
        follow: bool = True,
    ) -> Events:
        """What happens from this call on, or since "start" or an earlier stream's cursor."""
        ids = () if jobs is None else _listed(jobs)
        if jobs is not None and not ids:
            raise ValueError("jobs is empty; leave it out for the events of all jobs")
        return Events(
            self._rest.events(
                since, jobs=ids, tag=tag, user=user, names=several(names), tree=tree, follow=follow
            )
        )

    def resources(self) -> Resources:
        return results.to_resources(self._rest.resources())

    def _submit_bulk(
        self,
        bulk: rest.Json,
        together: bool | str,
        max_running: int | None,
        urgency: int | None,
        tags: Iterable[str],
        key: str | None,
    ) -> list[str]:
        if together:
            bulk["together"] = together
        if max_running is not None:
            bulk["max_running"] = max_running
        reply = self._rest.submit_bulk(bulk, urgency, several(tags), key)
        logged.of_submission(reply)
        return list(reply["ids"])

    def _wait_many(
        self,
        ids: list[str] | None,
        tag: str | None,
        until: Literal["all", "any"],
        timeout: float | None,
    ) -> dict[str, Status]:
        with _waiting(timeout) as seconds:
            seen = self._rest.wait_many(ids, tag=tag, until=until, timeout=seconds)
        logged.of_jobs(seen["jobs"])
        if not seen["done"]:
            active = sum(job["state"] != "INACTIVE" for job in seen["jobs"])
            raise TimeoutError(f"{active:,} of the jobs are still active after {timeout} s")
        self._rest.reap(seen["jobs"])
        return results.to_statuses(seen)


def _as_json(jobspec: Jobspec, carried: rest.Json | None = None) -> rest.Json:
    if not isinstance(jobspec, Mapping):
        raise TypeError(f"expected a jobspec as a dict, such as `build` gives, found {jobspec!r}")
    return submitter.carry_over(dict(jobspec), carried)


def _id(job: OneJob) -> str:
    if not isinstance(job, OneJob):
        raise TypeError(f"expected a Job, a Status or a job's id as text, found {job!r}")
    return job if isinstance(job, str) else job.id


def _listed(jobs: Jobs) -> list[str]:
    return [_id(job) for job in (several(jobs) if isinstance(jobs, Iterable) else [jobs])]


def _ids(jobs: Jobs | None, tag: str | None) -> list[str] | None:
    if (jobs is None) == (tag is None):
        raise TypeError("give either jobs or a tag")
    return None if jobs is None else _listed(jobs)


def _stream(name: Stream) -> Stream:
    if name not in ("stdout", "stderr"):
        raise ValueError(f'expected "stdout" or "stderr", found {name!r}')
    return name


@contextmanager
def _waiting(timeout: float | None) -> Iterator[float]:
    """So that a program that polls with short waits also rides out a restart."""
    seconds = math.inf if timeout is None else timeout
    deadline = time.monotonic() + seconds
    try:
        yield seconds
    except rest.UnreachableError as error:
        if time.monotonic() < deadline:
            raise
        raise TimeoutError(f"no answer after {timeout} s: {error}") from error
