"""Copying a job's output to our own: byte for byte, unless that is a terminal."""

import codecs
import os
import queue
import re
import select
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from skerry.api.client.rest import RestClient, StreamName
from skerry.api.client.transport import RefusedError
from skerry.api.text import printable

STDOUT, STDERR = 1, 2

# All but tab, line feed, and the carriage return that progress bars need; and what reorders text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def copy_output(
    client: RestClient, job_id: str, stream: StreamName, descriptor: int, follow: bool
) -> str | None:
    """Returns where the stream went, in a sentence, if the job sent it to a file."""
    chunks = client.output(job_id, stream, follow)
    try:
        for chunk in _as_plain_text(chunks) if os.isatty(descriptor) else chunks:
            _write(descriptor, chunk)
    except RefusedError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return str(error)
    return None


def _as_plain_text(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A terminal obeys what it is sent, and an admin reads anyone's output."""
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        yield _CONTROLS.sub(lambda found: printable(found[0]), text).encode()


def _write(descriptor: int, data: bytes) -> None:
    # Not through sys.stdout: a thread that holds its lock at exit aborts the interpreter.
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program on this terminal or pipe made it non-blocking
            select.select([], [descriptor], [])


def together(*tasks: Callable[[], object]) -> None:
    """Runs the tasks at once. The first error is raised without waiting for the others, which
    may be following a job that never ends; an executor would wait for them at exit."""
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def attempt(task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    for task in tasks:
        threading.Thread(target=attempt, args=(task,), daemon=True).start()
    for _ in tasks:
        if error := outcomes.get():
            raise error


_NAME = "skerry-client"  # The shepherd knows it: see its signalling.py.


def stand_by() -> None:
    """Its jobs get these from their instance, and its death would fail the script."""
    spared = [signal.SIGUSR1, signal.SIGUSR2]
    if "SKERRY_JOB_ID" in os.environ:
        spared.append(signal.SIGALRM)
        with suppress(OSError):  # By this name it is spared a warning that is SIGTERM or SIGINT.
            Path("/proc/self/comm").write_text(_NAME, "ascii")
    for number in spared:
        signal.signal(number, lambda *_: None)
