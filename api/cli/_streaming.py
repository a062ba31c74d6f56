"""Copying a job's output, byte for byte, to our own."""

import os
import queue
import select
import threading
from collections.abc import Callable
from http import HTTPStatus

from skerry.api.client import Client, RefusedError, StreamName

STDOUT, STDERR = 1, 2


def copy_output(
    client: Client, job_id: str, stream: StreamName, descriptor: int, follow: bool
) -> str | None:
    """Returns where the stream went, in a sentence, if the job sent it to a file."""
    try:
        for chunk in client.output(job_id, stream, follow):
            _write(descriptor, chunk)
    except RefusedError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return str(error)
    return None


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
