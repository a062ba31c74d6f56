"""Attaching to a job: copying its output to ours, and reporting on it until it ends."""

import codecs
import os
import queue
import re
import select
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from skerry.api.client.rest import RestClient, StreamName
from skerry.api.client.transport import RefusedError
from skerry.api.text import job_text, printable, say

STDOUT, STDERR = 1, 2

_FIRST_POLL = 0.25  # a shorter wait is not worth a word
_SLOWEST_POLL = 10.0  # the daemon works a reason out anew each time

# All but tab, line feed, and the carriage return that progress bars need; and what reorders text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def copy_output(
    client: RestClient,
    job_id: str,
    stream: StreamName,
    descriptor: int,
    follow: bool,
    tail: int | None = None,
) -> str | None:
    """Copy one stream: byte for byte, unless to a terminal.

    If the job sent the stream to a file, return a sentence that says where.
    """
    write = writer_to(descriptor)
    try:
        for chunk in client.output(job_id, stream, follow, tail):
            write(chunk)
    except RefusedError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return str(error)
    write(b"")
    return None


def writer_to(descriptor: int) -> Callable[[bytes], None]:
    """Return what writes a job's output there. No bytes are its end.

    Control characters are escaped for a terminal: it acts on them, and an admin reads anyone's.
    """
    if not os.isatty(descriptor):
        return partial(write_all, descriptor)
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(chunk: bytes) -> None:
        text = _CONTROLS.sub(lambda found: printable(found[0]), decoder.decode(chunk, not chunk))
        with suppress(termios.error):
            if not termios.tcgetattr(descriptor)[1] & termios.OPOST:  # Task 0 has it just now.
                text = text.replace("\n", "\r\n")
        write_all(descriptor, text.encode())

    return write


def write_all(descriptor: int, data: bytes) -> None:
    # Not through sys.stdout: a thread that holds its lock at exit aborts the interpreter.
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program on this terminal or pipe made it non-blocking
            select.select([], [descriptor], [])


def in_parallel(*tasks: Callable[[], object]) -> None:
    """Run the tasks in threads, and raise the first error at once.

    The others may be following a job that never ends, which an executor would wait for at exit.
    """
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def attempt(task: Callable[[], object]) -> None:
        try:
            task()
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    for task in tasks:
        threading.Thread(target=attempt, args=(task,), daemon=True).start()
    for _ in tasks:
        if error := outcomes.get():
            raise error


def attach(
    client: RestClient, job_id: str, explain: bool = True, *also: Callable[[], object]
) -> int:
    """Copy the job's output, from all its attempts, and return its exit code."""
    in_parallel(
        *also,
        partial(_report_progress, client, job_id, explain),
        partial(copy_output, client, job_id, "stdout", STDOUT, follow=True),
        partial(copy_output, client, job_id, "stderr", STDERR, follow=True),
    )
    job = client.wait(job_id)
    if job["result"] == "COMPLETED":
        job_text.stderr_warnings.report_jobs([job])
    else:
        job_text.report_end(job)
        with suppress(RefusedError):  # Its exit code matters more, and the instance may be gone.
            client.acknowledge(job_id)
    return job_text.exit_code(job)


def _report_progress(client: RestClient, job_id: str, explain: bool) -> None:
    """Report the job's warnings as they come and, to `explain`, why it waits or is retried."""
    pause, last_code, attempts_seen = _FIRST_POLL, None, 0
    while True:
        job = client.job(job_id, wait=pause)
        given_up = job["attempt"] - (not job_text.is_pending(job))
        if explain and given_up > attempts_seen:
            for each in client.attempts(job_id)["attempts"][attempts_seen:given_up]:
                ending = job_text.ending(each)
                say(f"{job_id} was queued again after attempt {each['attempt']}: {ending}")
            pause, last_code, attempts_seen = _FIRST_POLL, None, given_up
        if job["state"] == "INACTIVE":
            return
        job_text.stderr_warnings.report_jobs([job])
        why = explain and job_text.is_pending(job) and job["reason"]
        if why and why["code"] != last_code:
            last_code = why["code"]
            say(job_text.sentence(job))
        pause = min(2 * pause, _SLOWEST_POLL)
