"""What every adapter does: writing jobspecs, submitting them, and watching the jobs."""

from __future__ import annotations

import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from skerry.api.client.rest import MOST_IDS, PAGE, RestClient, batches
from skerry.api.client.transport import RESTART_PATIENCE, UnreachableError
from skerry.api.submit import Document, submitter
from skerry.api.text import job_text, printable
from skerry.api.text.job_text import JobWarnings
from skerry.jobspec import duration, template
from skerry.jobspec.builder import build
from skerry.jobspec.errors import JobspecError, SkerryError, quote

if TYPE_CHECKING:
    from skerry.scheduler.model.reason import ReasonCode

State = Literal["WAITING", "RUNNING", "COMPLETED", "FAILED", "CANCELED", "TIMEOUT", "UNKNOWN"]

Listener = Callable[["Status"], None]

_POLL_SECONDS = 0.25  # how late a start may be reported; an end is reported at once
_REST_PER_JOB = 50e-6  # between polls, so that many jobs do not keep the daemon busy
_LOST: tuple[ReasonCode, ...] = "lost", "node_lost"


class Status(NamedTuple):
    """How a job stands, in the terms that workflow tools share."""

    id: str
    state: State
    exit_code: int | None = None
    why: str = ""  # a sentence, if the job was left waiting or has ended badly
    is_lost: bool = False  # its node failed, through no fault of the job

    @property
    def has_ended(self) -> bool:
        return self.state not in ("WAITING", "RUNNING")


class Scheduler:
    """The daemon, found as the command line finds it. Once it has answered, it may restart."""

    def __init__(self, url: str | None, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[str] = set()
        self._job_warnings = JobWarnings(warn)
        self.client = RestClient(url, on_outage=warn, patience=RESTART_PATIENCE)
        self._listeners: dict[str, list[Listener]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(printable(message))

    def submit(
        self, jobspec: Document, urgency: int | None = None, tags: Sequence[str] = ()
    ) -> Status:
        job = self.client.submit(submitter.carry_over(jobspec), urgency, tags)
        self._job_warnings.report_submission(job["warnings"])
        reason = job_text.is_pending(job) and job["reason"]
        must_wait = reason and reason["code"] != "starting"
        why = printable(job_text.sentence(job)) if must_wait else ""
        return Status(job["id"], "WAITING", why=why)

    def acknowledge(self, job_id: str) -> None:
        """Keep a job that the tool makes up for from failing a script, or a `wait --all` there.

        To reap it would not do: a later `wait --all` still counts a reaped failure.
        """
        with suppress(SkerryError):  # Then it does, and the batch job's reason names it.
            self.client.acknowledge(job_id)

    def statuses(self, ids: Sequence[str]) -> Iterator[Status]:
        for some in batches(ids, PAGE):
            yield from self._statuses(some)

    def _statuses(self, ids: Sequence[str]) -> Iterator[Status]:
        reply = self.client.status_many(ids)
        self._job_warnings.report_jobs(reply["jobs"])
        for job_id in reply["unknown"]:
            yield Status(job_id, "UNKNOWN", why=f"Skerry has no job {quote(job_id)}")
        bad = [job["id"] for job in reply["jobs"] if job_text.has_ended_badly(job)]
        whole = {job["id"]: job for job in self.client.jobs(id=bad)["jobs"]} if bad else {}
        for brief in reply["jobs"]:
            job_id, result, exit_code = brief["id"], brief["result"], brief["exit_code"]
            if brief["state"] != "INACTIVE" or result is None:
                yield Status(job_id, "WAITING" if job_text.is_pending(brief) else "RUNNING")
            elif job := whole.get(job_id):
                is_lost = job["reason"] is not None and job["reason"]["code"] in _LOST
                yield Status(job_id, result, exit_code, printable(job_text.sentence(job)), is_lost)
            else:  # It completed, or has just been deleted.
                yield Status(job_id, result, exit_code)

    def watch(self, job_id: str, listener: Listener) -> None:
        """Call the listener with the job's status at every poll, and once with its end.

        The thread that does so lives only while there are jobs to watch.
        """
        with self._lock:
            self._listeners.setdefault(job_id, []).append(listener)
            if not (self._thread and self._thread.is_alive()):  # none survives a fork
                self._thread = threading.Thread(target=self._keep_watch, name="skerry", daemon=True)
                self._thread.start()

    def _keep_watch(self) -> None:
        while ids := self._ids_or_leave():
            for status in self._poll(ids):
                with self._lock:
                    listeners = list(self._listeners[status.id])
                    if status.has_ended:
                        del self._listeners[status.id]
                for listener in listeners:
                    listener(status)
            time.sleep(len(ids) * _REST_PER_JOB)

    def _ids_or_leave(self) -> list[str]:
        with self._lock:
            if not self._listeners:
                self._thread = None
            return list(self._listeners)

    def _poll(self, ids: list[str]) -> list[Status]:
        try:
            with suppress(UnreachableError):  # asking for the statuses waits out a restart
                self.client.wait_many(ids[:MOST_IDS], until="any", timeout=_POLL_SECONDS)
            return list(self.statuses(ids))
        except SkerryError as error:
            return [Status(each, "UNKNOWN", why=f"lost sight of {each}: {error}") for each in ids]


def jobspec(
    command: Sequence[str], *, queue: object, environment: Mapping[str, str], **options: Any
) -> Document:
    """Return what `build` does, with faults that name their setting."""
    named = {name: value for name, value in environment.items() if name}
    try:
        return build(command, queue=str(queue) if queue else None, environment=named, **options)
    except JobspecError as error:
        pointer, message = error.faults[0]
        raise SkerryError(f"{pointer.lstrip('/')}: {message}") from None


def literal(command: Sequence[str]) -> Sequence[str]:
    """Return a command that runs this one, and in which Skerry finds no `{{id}}` or other tag."""
    if any(template.tags(word) for word in command):
        return ["/bin/bash", "-c", f"exec -- {shell_words(command)}"]
    return command


def shell_words(words: Sequence[str]) -> str:
    """Quote the words for a shell, with the braces of tags set apart."""
    return re.sub(r"\{(?=\{)", "{''", shlex.join(words))


def to_file(path: str) -> Document:
    return {"type": "file", "path": path}


def file_stem(name: str) -> str:
    """Return the name, made fit to start that of an output file."""
    return re.sub(r"[^\w.+=,-]", "_", name, flags=re.ASCII)[:200]


def walltime(value: object) -> float:
    """Return a time limit in seconds, read as `skerry submit -t` would; 0 if none is given."""
    return duration.parse_limit(str(value).strip()) if value else 0


def count(name: str, value: object) -> int | None:
    """Return a whole-number setting, which may be missing or may have become text."""
    if value is None or value == "":
        return None
    try:
        number = float(str(value))
    except ValueError:
        number = -1.0
    if number < 0 or not number.is_integer():
        raise SkerryError(f"{name}: expected a whole number, not {quote(str(value))}")
    return int(number)
