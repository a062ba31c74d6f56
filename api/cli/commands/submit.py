"""`submit` and `batch`; `run` and `alloc`, which stand in for a job: streams, signals and exit."""

import argparse
import json
import os
import select
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from skerry.api.cli import stdin, survive_warning_signals
from skerry.api.cli.attach import attach
from skerry.api.client.input import Input, UsedUpError
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import RefusedError
from skerry.api.submit import Document, batch_script, submission, submitter
from skerry.api.text import say
from skerry.api.text.arguments import command
from skerry.api.text.job_text import stderr_warnings
from skerry.jobspec.errors import JobspecError, SkerryError

_CANCEL_GRACE = 2.0


@command(*submission.OPTIONS)
def submit(args: argparse.Namespace) -> None:
    submit_jobs(args, submission.prepare(args))


@command(*batch_script.OPTIONS)
def batch(args: argparse.Namespace) -> None:
    submit_jobs(args, batch_script.prepare(args))


@command(*submission.OPTIONS)
def run(args: argparse.Namespace) -> int:
    return run_jobs(args, submission.prepare(args))


@command(*batch_script.ALLOC_OPTIONS)
def alloc(args: argparse.Namespace) -> int:
    return run_jobs(args, batch_script.prepare_alloc(args))


def submit_jobs(args: argparse.Namespace, jobspecs: list[Document]) -> list[str]:
    """Submit the jobs, and print only their ids, so that a script can capture them."""
    if args.dry_run:
        _print_jobspecs(args, jobspecs)
        return []
    ids = _send(RestClient(args.url, instance=args.instance), args, jobspecs)
    if not args.quiet:
        print("\n".join(ids), flush=True)
    return ids


def run_jobs(args: argparse.Namespace, jobspecs: list[Document], explain: bool = True) -> int:
    """Submit the jobs, attach to each in turn, and return their greatest exit code."""
    if args.dry_run:
        _print_jobspecs(args, jobspecs)
        return 0
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    # Set before submitting, so that no signal can leave a job behind.
    interrupted = _catch_signals()
    survive_warning_signals()
    options, source = submitter.options_of(jobspecs[0]), None
    is_single = len(args.cc or jobspecs) == 1
    if options.get("pty"):
        if not is_single:
            args.usage_error("one terminal cannot serve several jobs; use submit, and then attach")
        return _run_in_terminal(client, args, jobspecs[0], interrupted)
    if options.get("input", {}).get("stdin", {}).get("type") == "service":
        source = stdin.source_or_empty()
    elif "input" not in options and args.input is None and (source := stdin.source()) and is_single:
        jobspecs = [_with_stdin(jobspecs[0], source)]
    ids = _send(client, args, jobspecs)
    with _canceling(client, ids, interrupted), ExitStack() as stack:
        if source and is_single:
            stack.enter_context(stdin.forwarding(client, ids[0], source, interrupted.set))
        elif source and not os.isatty(0) and select.select([0], [], [], 0)[0]:
            say("warning: several jobs do not get this command's stdin; give a file with --input")
        return max(attach(client, job_id, explain) for job_id in ids)


def _run_in_terminal(
    client: RestClient, args: argparse.Namespace, jobspec: Document, interrupted: threading.Event
) -> int:
    from skerry.api.cli import terminal

    if isinstance(wanted := submitter.options_of(jobspec)["pty"], dict):
        wanted["rows"], wanted["columns"] = terminal.size()
    with terminal.Terminal(can_end=True) as ours:
        [job_id] = ids = _send(client, args, [jobspec])
        with _canceling(client, ids, interrupted):
            try:
                return ours.attach(client, job_id, first=1, offset=0)
            except (RefusedError, UsedUpError):  # It would wait for input in vain.
                interrupted.set()
                raise


def _send(client: RestClient, args: argparse.Namespace, jobspecs: list[Document]) -> list[str]:
    if args.files:  # Only now, since a dry run shows them as they are written.
        jobspecs = submission.carry_over(args, jobspecs)
    if submission.is_single(args, jobspecs):
        job = client.submit(jobspecs[0], args.urgency, args.tag)
        stderr_warnings.report_submission(job["warnings"])
        return [job["id"]]
    bulk: Document = {"jobspecs": jobspecs}
    if args.cc:
        if len(jobspecs) == 1:
            bulk = {"jobspec": jobspecs[0], "copies": len(args.cc)}
        bulk["cc"] = args.cc
    reply = client.submit_bulk(bulk | submission.grouping(args), args.urgency, args.tag)
    stderr_warnings.report_submission(reply["warnings"])
    return reply["ids"]


def _print_jobspecs(args: argparse.Namespace, jobspecs: list[Document]) -> None:
    from skerry.jobspec.parser import parse  # slow to load, and the daemon does this otherwise

    parsed = [parse(jobspec) for jobspec in jobspecs]
    for fault in dict.fromkeys(fault for each in parsed for fault in each.warnings):
        say(f"warning: {fault}")
    for each in parsed * (len(args.cc or parsed) // len(parsed)):
        print(json.dumps(each.document, indent=2 if submission.is_single(args, jobspecs) else None))
    if refused := next((each.unsupported for each in parsed if each.unsupported), None):
        raise JobspecError(refused)


def _with_stdin(jobspec: Document, source: Input) -> Document:
    kind = {"type": "service"} | ({"interactive": True} if os.isatty(source.fd) else {})
    return submitter.with_options(jobspec, {"input": {"stdin": kind}})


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
