"""Writing jobs, submitting them and asking after them, as every adapter does."""

import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, UnreachableError
from skerry.api.submit import submitter
from skerry.api.text import job_text, printable
from skerry.api.text.job_warnings import JobWarnings
from skerry.jobspec import duration, template
from skerry.jobspec.build import build
from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.wording import quote

State = Literal["WAITING", "RUNNING", "COMPLETED", "FAILED", "CANCELED", "TIMEOUT", "UNKNOWN"]

_PATIENCE = 600.0  # long enough to upgrade the daemon; a workflow has nothing better to do
_IDS_A_CALL = 1000  # the most that are listed whole


class Status(NamedTuple):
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
        self._job_warnings = JobWarnings(lambda warning: warn(printable(warning)))
        self.client = RestClient(url, on_outage=warn, patience=_PATIENCE)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(printable(message))

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Those that a jobspec can hold."""
        return {name: value for name, value in variables.items() if name}

    def submit(self, jobspec: Json, urgency: int | None = None, tags: Sequence[str] = ()) -> Status:
        job = self.client.submit(submitter.carry_over(jobspec), urgency, tags)
        self._job_warnings.of_submission(job)
        must_wait = job_text.is_pending(job) and job["reason"]["code"] != "starting"
        return Status(job["id"], "WAITING", why=_sentence(job) if must_wait else "")

    def acknowledge(self, job_id: str) -> None:
        """For a job that the tool makes up for, and that should not fail a batch script."""
        with suppress(SkerryError):  # Then it does, and the batch job's reason names it.
            self.client.acknowledge(job_id)

    def statuses(self, ids: Sequence[str]) -> Iterator[Status]:
        for first in range(0, len(ids), _IDS_A_CALL):
            yield from self._statuses(ids[first : first + _IDS_A_CALL])

    def _statuses(self, ids: Sequence[str]) -> Iterator[Status]:
        reply = self.client.status_many(ids)
        self._job_warnings.of_jobs(reply["jobs"])
        for job_id in reply["unknown"]:
            yield Status(job_id, "UNKNOWN", why=f"Skerry has no job {quote(job_id)}")
        bad = [job["id"] for job in reply["jobs"] if job["result"] not in (None, "COMPLETED")]
        whole = {job["id"]: job for job in self.client.jobs(id=bad)["jobs"]} if bad else {}
        for job in reply["jobs"]:
            if job["state"] != "INACTIVE":
                yield Status(job["id"], "WAITING" if job_text.is_pending(job) else "RUNNING")
            elif job["id"] not in whole:  # It completed, or has just been deleted.
                yield Status(job["id"], job["result"], job["exit_code"])
            else:
                job = whole[job["id"]]
                is_lost = (job["reason"] or {}).get("code") in ("lost", "node_lost")
                yield Status(job["id"], job["result"], job["exit_code"], _sentence(job), is_lost)


def jobspec(command: Sequence[str], *, queue: object = None, **options: Any) -> Json:
    """As `build`, with faults that name their setting."""
    try:
        return build(command, queue=str(queue) if queue else None, **options)
    except JobspecError as error:
        pointer, message = error.faults[0]
        raise SkerryError(f"{pointer.lstrip('/')}: {message}") from None


def literal(command: Sequence[str]) -> Sequence[str]:
    """A command that runs this one, and in which Skerry finds no `{{id}}` or other tag."""
    if any(template.tags(word) for word in command):
        return ["/bin/bash", "-c", f"exec -- {shell_words(command)}"]
    return command


def shell_words(words: Sequence[str]) -> str:
    """Quoted for a shell, with the braces of tags set apart."""
    return re.sub(r"\{(?=\{)", "{''", shlex.join(words))


def to_file(path: str) -> Json:
    return {"type": "file", "path": path}


def file_stem(name: str) -> str:
    """The name, fit to start that of an output file."""
    return re.sub(r"[^\w.+=,-]", "_", name, flags=re.ASCII)[:200]


def walltime(value: object) -> float:
    """Seconds, read as `skerry submit -t` would. 0 if none is given."""
    return duration.parse_limit(str(value).strip()) if value else 0


def count(name: str, value: object) -> int | None:
    """A setting that may be missing, or may have become text on its way here."""
    if value is None or value == "":
        return None
    try:
        number = float(str(value))
    except ValueError:
        number = -1.0
    if number < 0 or not number.is_integer():
        raise SkerryError(f"{name}: expected a whole number, not {quote(str(value))}")
    return int(number)


def _sentence(job: Json) -> str:
    return printable(job_text.sentence(job))


Listener = Callable[[Status], None]

_LOOK = 0.25  # how late a start may be told; an end is told at once
_AWAITED = 100_000  # the most that one wait takes
_REST_PER_JOB = 50e-6  # between looks, so that many jobs do not keep the daemon busy


class Watcher:
    """Its thread lives only while there are jobs to watch."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._listeners: dict[str, list[Listener]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, job_id: str, listener: Listener) -> None:
        """The listener hears the job's status again and again, and its end once."""
        with self._lock:
            self._listeners.setdefault(job_id, []).append(listener)
            if not (self._thread and self._thread.is_alive()):  # none survives a fork
                self._thread = threading.Thread(target=self._run, name="skerry", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while ids := self._ids_or_leave():
            for status in self._statuses(ids):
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

    def _statuses(self, ids: list[str]) -> list[Status]:
        try:
            with suppress(UnreachableError):  # asking for the statuses waits out a restart
                self._scheduler.client.wait_many(ids[:_AWAITED], until="any", timeout=_LOOK)
            return list(self._scheduler.statuses(ids))
        except SkerryError as error:
            return [Status(each, "UNKNOWN", why=f"lost sight of {each}: {error}") for each in ids]
