"""The public client: the calls that a workflow needs, with typed results."""

import json
import logging
import math
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, overload

from skerry.api.client import results
from skerry.api.client.download import download
from skerry.api.client.events import EventStream
from skerry.api.client.input import Input
from skerry.api.client.rest import FILE_PIECE, RestClient, StreamName, Until
from skerry.api.client.results import Event, Job, Resources, Status
from skerry.api.client.transport import UnreachableError
from skerry.api.submit import Document, submitter
from skerry.api.text.job_text import JobWarnings
from skerry.jobspec.builder import several

Jobspec = Mapping[str, Any]  # from `build`, the short form, or any jobspec as Flux writes it
OneJob = str | Job | Status
Jobs = OneJob | Iterable[OneJob]

# Not by `warnings.warn`, which may be set to raise, and the jobs' ids would then be lost.
warning_log = JobWarnings(logging.getLogger("skerry").warning)


class Events:
    """An iterator of events, and a context manager. One thread iterates; any may close it."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream

    @property
    def cursor(self) -> str:
        """The place after the last event that was given. Pass it as `since` to go on there."""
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
    """A client of the daemon at `url` or SKERRY_URL, else of the local one. Threads may share it.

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
        self._rest = RestClient(url, token, instance=owner, patience=patience)
        self._rest.whoami()

    def submit(
        self,
        jobspec: Jobspec,
        *,
        urgency: int | None = None,
        tags: Iterable[str] = (),
        key: str | None = None,
    ) -> Job:
        """Submit a job, and return it once it is on disk. The same `key` gives the same job."""
        reply = self._rest.submit(_document(jobspec), urgency, several(tags), key)
        warning_log.report_submission(reply["warnings"])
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
        """Submit all the jobs or none, and return their ids. With `together`, they start as one.

        For a graph, let a dependency's value be "#NAME" or "#POSITION" of jobs in this call.
        """
        carried = submitter.shell_options()
        if not (documents := [_document(each, carried) for each in jobspecs]):
            return []
        bulk = {"jobspecs": documents, "together": together or None, "max_running": max_running}
        return self._submit_bulk(bulk, urgency, tags, key)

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
        """Submit copies as `submit_many` would. Each has its number, from 0, in SKERRY_JOB_CC."""
        if copies == 0:
            return []
        bulk = {"jobspec": _document(jobspec), "copies": copies}
        bulk |= {"together": together or None, "max_running": max_running}
        return self._submit_bulk(bulk, urgency, tags, key)

    def fit(
        self,
        jobspecs: Jobspec | Iterable[Jobspec],
        *,
        together: bool | Literal["same-node"] = False,
        max_running: int | None = None,
        urgency: int | None = None,
    ) -> list[results.Trial]:
        """Say what would become of each job if `submit_many` were called now. Nothing changes."""
        listed = [jobspecs] if isinstance(jobspecs, Mapping) else jobspecs
        if not (documents := list(map(_document, listed))):
            return []
        grouping = {"together": together or None, "max_running": max_running}
        reply = self._rest.fit(documents, urgency, **grouping)
        return list(map(results.to_trial, reply["results"]))

    def job(self, job: OneJob) -> Job:
        return results.to_job(self._rest.job(_id(job)))

    def jobs(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        tag: str | None = None,
        user: str | None = None,
        queue: str | None = None,
        tree: bool = False,
        limit: int | None = None,
    ) -> list[Job]:
        """List jobs, newest first. `state` may also be "pending", "running" or "active".

        With `tree`, the jobs of the instances below are listed too.
        """
        filters = {"state": state, "name": name, "tag": tag, "user": user, "queue": queue}
        page = self._rest.jobs(limit, **filters, tree="true" if tree else None)
        return [results.to_job(job) for job in page["jobs"]]

    def jobspec(self, job: OneJob) -> Document:
        """Return the job's jobspec as it is stored, which can be submitted again."""
        return self._rest.jobspec(_id(job))

    def resource_set(self, job: OneJob) -> Document:
        """Return what the job was granted, as Flux's R."""
        return dict(json.loads(self._rest.read(_id(job), "R")))

    def eventlog(self, job: OneJob) -> list[Document]:
        """Return the job's event log, in Flux's format."""
        return list(map(json.loads, self._rest.read(_id(job), "eventlog").splitlines()))

    def attempts(self, job: OneJob) -> list[results.Attempt]:
        """Return the job's runs, oldest first. The last may not have ended."""
        return list(map(results.to_attempt, self._rest.attempts(_id(job))["attempts"]))

    def processes(self, job: OneJob) -> list[results.Process]:
        """Return the job's processes as they are now, on all of its nodes."""
        return list(map(results.to_process, self._rest.processes(_id(job))["processes"]))

    def status(self, jobs: Jobs | None = None, *, tag: str | None = None) -> dict[str, Status]:
        """Return the statuses of these jobs, or of yours with that tag, by id."""
        return results.to_statuses(self._rest.status_many(_ids(jobs, tag), tag=tag))

    def wait(self, job: OneJob, *, timeout: float | None = None) -> Job:
        """Return the job once it has ended, well or badly. Raise TimeoutError after `timeout`."""
        with _waiting(timeout) as seconds:
            reply = self._rest.wait(_id(job), seconds)
        result = results.to_job(reply)
        warning_log.report(result.id, result.warnings)
        if result.state != "INACTIVE":
            why = f": {result.reason}" if result.reason else ""
            raise TimeoutError(f"job {result.id} is still in {result.state} after {timeout} s{why}")
        self._rest.reap([reply])
        return result

    def wait_all(
        self, jobs: Jobs | None = None, *, tag: str | None = None, timeout: float | None = None
    ) -> dict[str, Status]:
        """Return the statuses once all the jobs have ended, even those tagged meanwhile."""
        return self._wait_many(jobs, tag, "all", timeout)

    def wait_any(
        self, jobs: Jobs | None = None, *, tag: str | None = None, timeout: float | None = None
    ) -> dict[str, Status]:
        """Return the statuses once at least one of the jobs has ended."""
        return self._wait_many(jobs, tag, "any", timeout)

    def cancel(
        self, jobs: Jobs | None = None, *, tag: str | None = None, message: str | None = None
    ) -> dict[str, Status]:
        """Cancel the jobs, and return their statuses. Running ones may take a moment to end."""
        return results.to_statuses(
            self._rest.cancel_many(_ids(jobs, tag), tag=tag, message=message)
        )

    def acknowledge(self, job: OneJob) -> Job:
        """Keep an ended job from failing its instance's script, or a `wait --all` there."""
        return results.to_job(self._rest.acknowledge(_id(job)))

    # To mypy an id is also several ids, as text is an iterable of text.
    @overload
    def hold(self, job: OneJob) -> Job: ...  # type: ignore[overload-overlap]
    @overload
    def hold(
        self, job: Iterable[OneJob] | None = None, *, tag: str | None = None
    ) -> dict[str, Status]: ...
    def hold(self, job: Jobs | None = None, *, tag: str | None = None) -> Job | dict[str, Status]:
        """Hold one job and return it, or several in one request and return their statuses."""
        if isinstance(job, OneJob) and tag is None:
            return results.to_job(self._rest.hold(_id(job)))
        return results.to_statuses(self._rest.hold_many(_ids(job, tag), tag=tag))

    @overload
    def release(self, job: OneJob) -> Job: ...  # type: ignore[overload-overlap]
    @overload
    def release(
        self, job: Iterable[OneJob] | None = None, *, tag: str | None = None
    ) -> dict[str, Status]: ...
    def release(
        self, job: Jobs | None = None, *, tag: str | None = None
    ) -> Job | dict[str, Status]:
        """Release one job or several, and return what `hold` would."""
        if isinstance(job, OneJob) and tag is None:
            return results.to_job(self._rest.release(_id(job)))
        return results.to_statuses(self._rest.release_many(_ids(job, tag), tag=tag))

    @overload
    def update(  # type: ignore[overload-overlap]
        self, job: OneJob, *, urgency: int | None = None, duration: float | str | None = None
    ) -> Job: ...
    @overload
    def update(
        self,
        job: Iterable[OneJob] | None = None,
        *,
        tag: str | None = None,
        urgency: int | None = None,
        duration: float | str | None = None,
    ) -> dict[str, Status]: ...
    def update(
        self,
        job: Jobs | None = None,
        *,
        tag: str | None = None,
        urgency: int | None = None,
        duration: float | str | None = None,
    ) -> Job | dict[str, Status]:
        """Change waiting jobs' urgency, or any job's time limit, and return what `hold` would.

        `duration` is seconds, a time such as "3d", or one to add, such as "+2h".
        """
        if isinstance(job, OneJob) and tag is None:
            return results.to_job(self._rest.update(_id(job), urgency, duration))
        reply = self._rest.update_many(_ids(job, tag), tag=tag, urgency=urgency, duration=duration)
        return results.to_statuses(reply)

    @overload
    def kill(self, job: OneJob, signal: str | int = "TERM") -> Job: ...  # type: ignore[overload-overlap]
    @overload
    def kill(
        self,
        job: Iterable[OneJob] | None = None,
        signal: str | int = "TERM",
        *,
        tag: str | None = None,
    ) -> dict[str, Status]: ...
    def kill(
        self, job: Jobs | None = None, signal: str | int = "TERM", *, tag: str | None = None
    ) -> Job | dict[str, Status]:
        """Signal the tasks of running jobs, and return what `hold` would. It cancels nothing."""
        if isinstance(job, OneJob) and tag is None:
            return results.to_job(self._rest.signal(_id(job), signal))
        return results.to_statuses(self._rest.signal_many(_ids(job, tag), tag=tag, signal=signal))

    def logs(self, job: OneJob, stream: StreamName = "stdout", *, tail: int | None = None) -> bytes:
        """Return what the job has written so far, or only its last `tail` lines."""
        return b"".join(self._rest.output(_id(job), _stream(stream), tail=tail))

    def follow_logs(
        self, job: OneJob, stream: StreamName = "stdout", *, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yield the job's output in pieces as they come, until the job has ended."""
        return self._rest.output(_id(job), _stream(stream), follow=True, tail=tail)

    def files(self, job: OneJob) -> list[results.KeptFile]:
        """List the files that an ended job has kept."""
        return [results.to_kept_file(each) for each in self._rest.files(_id(job))["files"]]

    def read_file(self, job: OneJob, path: str) -> bytes:
        """Return one of those files."""
        pieces = [self._rest.file(_id(job), path, 0)]
        while len(pieces[-1]) == FILE_PIECE:
            pieces.append(self._rest.file(_id(job), path, len(pieces) * FILE_PIECE))
        return b"".join(pieces)

    def fetch(self, job: OneJob, directory: str | PathLike[str] = ".") -> list[Path]:
        """Write them all into the directory, over any of the same names. Return their paths."""
        id = _id(job)
        return [*download(self._rest, id, Path(directory), lambda w: warning_log.report(id, [w]))]

    def exec(
        self, job: OneJob, command: Iterable[str], *, input: bytes = b"", node: str | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command inside a running job, by default on its first node, until it exits."""
        from skerry.api.client import channel

        id, words, output = _id(job), several(command), [bytearray() for _ in range(3)]
        if not words:
            raise ValueError("the command is empty")
        attempt = channel.running_attempt(self._rest, id)
        opened = channel.Channel(self._rest, id, attempt, command=words, node=node)
        with tempfile.TemporaryFile() as file:
            file.write(input)
            file.seek(0)
            end = opened.carry(Input(file.fileno()), lambda n, data: output[n].extend(data))
        return subprocess.CompletedProcess(words, channel.exit_code(end), *map(bytes, output[1:]))

    @contextmanager
    def forward(self, job: OneJob, name: str | None = None, *, local: int = 0) -> Iterator[int]:
        """Wait for a job's port, carry it to 127.0.0.1 meanwhile, and give its number there."""
        from skerry.api.client.forwarding import Forwarding

        warn = logging.getLogger("skerry").warning
        with Forwarding(self._rest, _id(job), name, local, warn) as forwarding:
            yield forwarding.port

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
        """Stream the events from this call on, or since "start" or an earlier stream's cursor."""
        ids = () if jobs is None else _listed(jobs)
        if jobs is not None and not ids:
            raise ValueError("jobs is empty; leave it out for the events of all jobs")
        names = several(names)
        stream = EventStream(
            self._rest, since, jobs=ids, tag=tag, user=user, names=names, tree=tree, follow=follow
        )
        return Events(stream)

    def resources(self) -> Resources:
        return results.to_resources(self._rest.resources())

    def node(self, name: str) -> results.Node:
        """Return a node. Its `raw` has the jobs that hold it, as "holders"."""
        return results.to_node(self._rest.node(name))

    def queues(self) -> list[results.Queue]:
        """Return the named queues, if there are any."""
        return list(map(results.to_queue, self._rest.queues()["queues"]))

    def usage(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        user: str | None = None,
        by: Literal["user", "queue"] = "user",
    ) -> list[results.Usage]:
        """Return what was held between those times, the most cores first."""
        return list(map(results.to_usage, self._rest.usage(since, until, user, by)["usage"]))

    def instance(self) -> results.Instance:
        """Return the instance that this client's calls are about."""
        return results.to_instance(self._rest.instance())

    def failures(self) -> list[results.Failure] | None:
        """Return the instance's jobs that did not complete; None if it has no script."""
        failures = self._rest.failures()["failures"]
        return None if failures is None else list(map(results.to_failure, failures))

    def whoami(self) -> results.Caller:
        me = self._rest.whoami()
        return results.Caller(user=me["user"], uid=me["uid"], role=me["role"])

    def jobspec_schema(self) -> Document:
        """Return the daemon's JSON Schema of a jobspec and its short form."""
        return self._rest.jobspec_schema()

    def metrics(self) -> str:
        """Return the daemon's metrics, in Prometheus's text format."""
        return self._rest.metrics()

    def is_alive(self) -> bool:
        """Return whether the daemon answers just now. Unlike other calls, this does not wait."""
        return self._rest.is_alive()

    def _submit_bulk(
        self, bulk: Document, urgency: int | None, tags: Iterable[str], key: str | None
    ) -> list[str]:
        reply = self._rest.submit_bulk(bulk, urgency, several(tags), key)
        warning_log.report_submission(reply["warnings"])
        return reply["ids"]

    def _wait_many(
        self, jobs: Jobs | None, tag: str | None, until: Until, timeout: float | None
    ) -> dict[str, Status]:
        with _waiting(timeout) as seconds:
            reply = self._rest.wait_many(_ids(jobs, tag), tag=tag, until=until, timeout=seconds)
        warning_log.report_jobs(reply["jobs"])
        if not reply["done"]:
            active = sum(job["state"] != "INACTIVE" for job in reply["jobs"])
            raise TimeoutError(f"{active:,} of the jobs are still active after {timeout} s")
        self._rest.reap(reply["jobs"])
        return results.to_statuses(reply)


def _document(jobspec: Jobspec, carried: Document | None = None) -> Document:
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


def _stream(name: StreamName) -> StreamName:
    if name not in ("stdout", "stderr"):
        raise ValueError(f'expected "stdout" or "stderr", found {name!r}')
    return name


@contextmanager
def _waiting(timeout: float | None) -> Iterator[float]:
    """Yield the seconds to wait. An outage that outlasts them is a timeout, so polling goes on."""
    seconds = math.inf if timeout is None else timeout
    deadline = time.monotonic() + seconds
    try:
        yield seconds
    except UnreachableError as error:
        if time.monotonic() < deadline:
            raise
        raise TimeoutError(f"no answer after {timeout} s: {error}") from error
