"""Submit a job, stay with it until it ends, and stand in for it: output, signals, exit code."""

import argparse
import fcntl
import os
import signal
import stat
import termios
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from skerry.api.cli.attach import STDERR, STDOUT, copy_output, stand_by, together
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError
from skerry.api.submit import submission as _submission
from skerry.api.submit.submission import Submission
from skerry.api.text import job_text, job_warnings, say
from skerry.jobspec.errors import SkerryError

_FIRST_LOOK = 0.25  # a shorter wait is not worth a word
_SLOWEST_LOOK = 10.0  # the daemon works a reason out anew each time
_CANCEL_GRACE = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _submission.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_submission(args, _submission.prepare(args))


def run_submission(args: argparse.Namespace, submission: Submission, explain: bool = True) -> int:
    if args.dry_run:
        submission.print()
        return 0
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    # Set before submitting, so that no signal can leave a job behind.
    interrupted = _catch_signals()
    stand_by()
    ids = submission.send(client)
    with _canceling(client, ids, interrupted), _telling_of_stdin(args):
        return max(attach(client, job_id, explain) for job_id in ids)


@contextmanager
def _telling_of_stdin(args: argparse.Namespace) -> Iterator[None]:
    """Input that is there from the start is told of at once, and any other at the end."""

    def tell() -> bool:
        if is_meant := args.input is None and _has_unread_stdin():
            say("warning: the job does not get this command's stdin; give it a file with --input")
        return is_meant

    is_told = tell()
    yield
    if not is_told:
        tell()


def _has_unread_stdin() -> bool:
    with suppress(OSError):
        about = os.fstat(0)
        if stat.S_ISREG(about.st_mode):  # One that is partly read is that of the caller's loop.
            return about.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        return stat.S_ISFIFO(about.st_mode) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _catch_signals() -> threading.Event:
    interrupted = threading.Event()

    def on_signal(number: int, _frame: object) -> None:
        if interrupted.is_set():
            raise SystemExit(128 + number)
        interrupted.set()

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    return interrupted


@contextmanager
def _canceling(
    client: RestClient, ids: Sequence[str], interrupted: threading.Event
) -> Iterator[None]:
    """Cancels the jobs once interrupted, or once nobody reads their output."""

    def cancel() -> None:
        interrupted.wait()
        try:
            client.cancel_many(ids)
        except SkerryError as error:
            say(f"could not cancel: {error}")

    canceler = threading.Thread(target=cancel, daemon=True)
    canceler.start()
    try:
        yield
    except BrokenPipeError:
        interrupted.set()
        raise
    finally:
        # Wrappers such as timeout(1) signal twice at once; the cancel must still get out.
        if interrupted.is_set():
            canceler.join(_CANCEL_GRACE)
            if canceler.is_alive():
                say("the daemon has not confirmed the cancel; check with `skerry jobs`")


def attach(client: RestClient, job_id: str, explain: bool = True) -> int:
    """Copies the job's output, from all its attempts, and returns its exit code."""
    together(
        partial(_narrate, client, job_id, explain),
        partial(copy_output, client, job_id, "stdout", STDOUT, follow=True),
        partial(copy_output, client, job_id, "stderr", STDERR, follow=True),
    )
    job = client.wait(job_id)
    if job["result"] == "COMPLETED":
        job_warnings.on_stderr.of_jobs([job])
    else:
        job_text.tell_end(job)
        with suppress(RefusedError):  # Its exit code matters more, and the instance may be gone.
            client.acknowledge(job_id)
    return job_text.exit_code(job)


def _narrate(client: RestClient, job_id: str, explain: bool) -> None:
    """Tells the job's warnings as they come.

    To `explain`, also why it waits whenever the kind of reason changes, and why it was tried again.
    """
    pause, told_code, told_attempts = _FIRST_LOOK, None, 0
    while True:
        job = client.job(job_id, wait=pause)
        if explain and (over := _attempts_given_up(job)) > told_attempts:
            for each in client.attempts(job_id)["attempts"][told_attempts:over]:
                ending = job_text.ending(each)
                say(f"{job_id} was queued again after attempt {each['attempt']}: {ending}")
            pause, told_code, told_attempts = _FIRST_LOOK, None, over
        if job["state"] == "INACTIVE":
            return
        job_warnings.on_stderr.of_jobs([job])
        why = explain and job_text.is_pending(job) and job["reason"]
        if why and why["code"] != told_code:
            told_code = why["code"]
            say(job_text.sentence(job))
        pause = min(2 * pause, _SLOWEST_LOOK)


def _attempts_given_up(job: Json) -> int:
    return int(job["attempt"]) - (not job_text.is_pending(job))
