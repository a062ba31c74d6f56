"""`submit`, `batch` and `run`, which stands in for its job: output, signals and exit code."""

import argparse
import fcntl
import json
import os
import signal
import stat
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from skerry.api.cli import survive_warning_signals
from skerry.api.cli.attach import attach
from skerry.api.client.rest import RestClient
from skerry.api.submit import Document, batch_script, submission, submitter
from skerry.api.submit.submission import Submission
from skerry.api.text import say
from skerry.api.text.arguments import Run
from skerry.api.text.job_text import stderr_warnings
from skerry.jobspec.errors import JobspecError, SkerryError

_CANCEL_GRACE = 2.0


def submit(parser: argparse.ArgumentParser) -> Run:
    submission.add_arguments(parser)
    return lambda args: submit_jobs(args, submission.prepare(args))


def batch(parser: argparse.ArgumentParser) -> Run:
    batch_script.add_arguments(parser)
    return lambda args: submit_jobs(args, batch_script.prepare(args))


def run(parser: argparse.ArgumentParser) -> Run:
    submission.add_arguments(parser)
    return lambda args: run_jobs(args, submission.prepare(args))


def submit_jobs(
    args: argparse.Namespace, jobs: Submission, then: Callable[[list[str]], int] | None = None
) -> int:
    """Submit the jobs, print only their ids so that a script can capture them, and call `then`."""
    if args.dry_run:
        return _print_jobspecs(jobs)
    ids = _send(RestClient(args.url, instance=args.instance), jobs)
    if not args.quiet:
        print("\n".join(ids), flush=True)
    return then(ids) if then else 0


def run_jobs(args: argparse.Namespace, jobs: Submission, explain: bool = True) -> int:
    """Submit the jobs, attach to each in turn, and return their greatest exit code."""
    if args.dry_run:
        return _print_jobspecs(jobs)
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    # Set before submitting, so that no signal can leave a job behind.
    interrupted = _catch_signals()
    survive_warning_signals()
    ids = _send(client, jobs)
    with _canceling(client, ids, interrupted), _warning_of_stdin(args):
        return max(attach(client, job_id, explain) for job_id in ids)


def _send(client: RestClient, jobs: Submission) -> list[str]:
    jobspecs = [submitter.carry_over(each, jobs.carried) for each in jobs.jobspecs]
    if jobs.is_single:
        job = client.submit(jobspecs[0], jobs.urgency, jobs.tags)
        stderr_warnings.report_submission(job["warnings"])
        return [job["id"]]
    bulk: Document = {"jobspecs": jobspecs}
    if jobs.copies:
        if len(jobspecs) == 1:
            bulk = {"jobspec": jobspecs[0], "copies": len(jobs.copies)}
        bulk["cc"] = jobs.copies
    reply = client.submit_bulk(bulk | jobs.grouping, jobs.urgency, jobs.tags)
    stderr_warnings.report_submission(reply["warnings"])
    return reply["ids"]


def _print_jobspecs(jobs: Submission) -> int:
    from skerry.jobspec.parser import parse  # slow to load, and the daemon does this otherwise

    parsed = [parse(jobspec) for jobspec in jobs.jobspecs]
    for fault in dict.fromkeys(fault for each in parsed for fault in each.warnings):
        say(f"warning: {fault}")
    for each in parsed * (len(jobs.copies or parsed) // len(parsed)):
        print(json.dumps(each.document, indent=2 if jobs.is_single else None))
    if refused := next((each.unsupported for each in parsed if each.unsupported), None):
        raise JobspecError(refused)
    return 0


@contextmanager
def _warning_of_stdin(args: argparse.Namespace) -> Iterator[None]:
    """Warn of input that no job will get: at once if it is there already, or else at the end."""

    def warn() -> bool:
        if is_meant := args.input is None and _has_unread_stdin():
            say("warning: the job does not get this command's stdin; give it a file with --input")
        return is_meant

    has_warned = warn()
    yield
    if not has_warned:
        warn()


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
    """Cancel the jobs once interrupted, or once nobody reads their output."""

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
