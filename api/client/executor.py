"""A `concurrent.futures.Executor` whose calls are commands, each run as a job.

Its jobs carry a tag of its own, and one thread follows that tag's events and completes the futures.
"""

import concurrent.futures
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from skerry.api.client.public import Client, warning_log
from skerry.api.client.rest import batches
from skerry.api.client.results import Event, Reason, Status
from skerry.api.submit import Document, submitter
from skerry.jobspec.builder import build, several
from skerry.jobspec.errors import SkerryError

Command = Sequence[str | os.PathLike[str]]

_JOBS_A_SUBMISSION = 200  # Each holds a whole environment, and a request has a limit.


class JobFailedError(SkerryError):
    """The job failed, timed out, or was canceled while it ran."""

    def __init__(self, status: Status, reason: Reason | None) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return f"job {self.status.id} ended as {self.status.result}: {self.reason}"


class JobFuture(concurrent.futures.Future[Status]):
    """The future of one job. `cancel` works until the job runs; after that, `Client.cancel`."""

    def __init__(self, job: str, client: Client) -> None:
        super().__init__()
        self.job = job
        self._client = client
        self._has_left_pending = threading.Lock()  # taken once, by whoever moves it on

    def cancel(self) -> bool:
        if self._withdraw():
            self._client.cancel(self.job)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Status:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if isinstance(error := super().exception(timeout), JobFailedError):
            with suppress(SkerryError):  # The program now knows, so its script need not fail.
                self._client.wait(self.job, timeout=0)
        return error

    def _withdraw(self) -> bool:
        if not self._has_left_pending.acquire(blocking=False):
            return False
        super().cancel()
        self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        return True

    def _set_running(self) -> None:
        if self._has_left_pending.acquire(blocking=False):
            self.set_running_or_notify_cancel()

    def _complete(self, outcome: Status | Exception) -> None:
        self._set_running()
        if not self.running():
            return
        if isinstance(outcome, Status):
            self.set_result(outcome)
        else:
            self.set_exception(outcome)


class Executor(concurrent.futures.Executor):
    """Runs commands as jobs. `options` are those of `build`, and `submit` may override them.

    Like subprocesses, jobs have this program's environment and directory unless told otherwise.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        urgency: int | None = None,
        tags: Iterable[str] = (),
        **options: Any,
    ) -> None:
        build(["true"], **options)  # A misspelt option should fail here.
        self.client = client or Client()
        own_tag = f"executor-{os.urandom(8).hex()}"
        self._tags = [own_tag, *several(tags)]
        self._urgency = urgency
        self._options = options
        self._lock = threading.Lock()  # over what follows, and never held in a call or a callback
        self._active: dict[str, JobFuture] = {}
        self._submitting = 0
        self._unclaimed: dict[str, JobFuture] = {}  # ended before their submission's reply came
        self._refusal: Exception | None = None  # why no more can be submitted
        self._is_broken = False
        self._events = self.client.events(tag=own_tag, names=("alloc", "clean"))
        self._follower = threading.Thread(target=self._follow, name=own_tag, daemon=True)
        self._follower.start()

    def submit(self, command: Command, /, *arguments: object, **options: Any) -> JobFuture:  # type: ignore[override]
        """Submit the command with the arguments after it. Return once the job is on disk."""
        (future,) = self._submit([self._jobspec(command, arguments, options)])
        return future

    def map(  # type: ignore[override]
        self,
        command: Command,
        /,
        *iterables: Iterable[object],
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Status]:
        """Submit a job for each item, as its last argument, and yield the results in order."""
        deadline = None if timeout is None else time.monotonic() + timeout
        jobspecs = (self._jobspec(command, each, options) for each in zip(*iterables, strict=False))
        futures: list[JobFuture] = []
        try:
            while batch := list(islice(jobspecs, _JOBS_A_SUBMISSION)):
                futures += self._submit(list(map(_appending, batch)) if futures else batch)
        except BaseException:
            self._cancel(futures)
            raise
        return self._results(futures, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._refusal = self._refusal or RuntimeError("cannot submit after shutdown")
            futures = list(self._active.values())
        if cancel_futures:
            self._cancel(futures)
        self._close_if_finished()
        if wait:
            self._follower.join()

    def _jobspec(
        self, command: Command, arguments: Iterable[object], options: dict[str, Any]
    ) -> Document:
        if isinstance(command, str) or not isinstance(command, Sequence):
            raise TypeError(f"expected a list of a program and its arguments, found {command!r}")
        words = [
            os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word)
            for word in (*command, *arguments)
        ]
        given = self._options | options
        if given.get("scratch"):
            return build(words, **given)
        if "environment" not in given:
            shell_options = given.get("shell_options") or {}
            given["environment"] = submitter.variables_for(dict(os.environ), shell_options)
        given["cwd"] = os.path.abspath(given.get("cwd") or ".")  # noqa: PTH100  it keeps symlinks
        return build(words, **given)

    def _submit(self, jobspecs: list[Document]) -> list[JobFuture]:
        with self._lock:
            if self._refusal:
                raise self._refusal
            self._submitting += 1
        ids: list[str] = []
        try:
            ids = self.client.submit_many(jobspecs, urgency=self._urgency, tags=self._tags)
        finally:
            with self._lock:
                futures = [self._claim(id) for id in ids]
                self._submitting -= 1
                if not self._submitting:
                    self._unclaimed.clear()
            self._close_if_finished()
        if self._is_broken:
            self._abandon()
        return futures

    def _claim(self, job: str) -> JobFuture:
        return self._unclaimed.pop(job) if job in self._unclaimed else self._future_of(job)

    def _future_of(self, job: str) -> JobFuture:
        if job not in self._active:
            self._active[job] = JobFuture(job, self.client)
        return self._active[job]

    def _results(self, futures: list[JobFuture], deadline: float | None) -> Iterator[Status]:
        try:
            for future in futures:
                yield future.result(None if deadline is None else deadline - time.monotonic())
        finally:
            self._cancel(futures)

    def _cancel(self, futures: list[JobFuture]) -> None:
        ids = [future.job for future in reversed(futures) if future._withdraw()]
        for some in batches(ids):
            self.client.cancel(some)

    def _follow(self) -> None:
        try:
            for event in self._events:
                if event.job:
                    self._on_event(event.job, event)
                else:
                    self._give_up_on_deleted_jobs()
                self._close_if_finished()
        except Exception as error:
            with self._lock:
                self._refusal, self._is_broken = error, True
            self._events.close()
            self._abandon()

    def _on_event(self, job: str, event: Event) -> None:
        warnings = tuple(event.raw.get("warnings", ()))
        warning_log.report(job, warnings)
        with self._lock:
            future = self._future_of(job)
            if event.result:
                del self._active[job]
                if self._submitting:
                    self._unclaimed[job] = future
        if not event.result:
            future._set_running()
        elif event.result != "CANCELED" or not future._withdraw():
            end = Status(
                id=job,
                state="INACTIVE",
                result=event.result,
                exit_code=event.exit_code,
                warnings=warnings,
            )
            is_completed = end.result == "COMPLETED"
            future._complete(end if is_completed else JobFailedError(end, event.reason))

    def _give_up_on_deleted_jobs(self) -> None:
        with self._lock:
            ids = list(self._active)
        for some in batches(ids):
            for job, status in self.client.status(some).items():
                if status.state == "UNKNOWN":
                    with self._lock:
                        future = self._active.pop(job)
                    future._complete(SkerryError(f"job {job} was deleted before its end was seen"))

    def _abandon(self) -> None:
        """Fail every unfinished future, since no more events will come. The jobs may run on."""
        with self._lock:
            futures, self._active = self._active, {}
        assert self._refusal, "an executor is abandoned without a cause"
        for future in futures.values():
            future._complete(self._refusal)

    def _close_if_finished(self) -> None:
        with self._lock:
            is_finished = self._refusal and not self._active and not self._submitting
        if is_finished:
            self._events.close()


def _appending(jobspec: Document) -> Document:
    """Make the job append its output, or each batch of a map would empty the file they share."""
    shell = jobspec["attributes"]["system"].get("shell", {})
    if output := shell.get("options", {}).get("output"):
        shell["options"] = shell["options"] | {"output": output | {"mode": "append"}}
    return jobspec
