"""The commands that follow jobs as they run: `wait`, `logs` and `events`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from skerry.api.cli import selection, survive_warning_signals
from skerry.api.cli.attach import STDERR, STDOUT, copy_output, in_parallel
from skerry.api.client.events import EventStream
from skerry.api.client.rest import MOST_IDS, RestClient, StreamName
from skerry.api.client.transport import RefusedError, UnreachableError
from skerry.api.text import arguments, job_text, printable, say
from skerry.api.text.arguments import INSTANCE, JOB, JSON, Option, command, one_of
from skerry.jobspec import duration
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.api.client.events import AnyEvent
    from skerry.scheduler.model.views.jobs import FailureView, JobStatusView, WaitedView

_TIMED_OUT = 124  # as timeout(1)
_TIMEOUT_HELP = f"exit with {_TIMED_OUT} after so long: seconds, or such as 2h (default: never)"
_POLL_SECONDS, _TERMINAL_POLL_SECONDS = 5.0, 0.5  # between reports; the end is seen at once
_JOBS_A_SECOND = 10_000  # Each poll lists every job that is left, so many are polled less often.


@command(
    *selection.OPTIONS,
    Option("--timeout TIME", _TIMEOUT_HELP, duration.parse, default=math.inf),
    JSON,
)
def wait(args: argparse.Namespace) -> int:
    survive_warning_signals()
    client = selection.client_for(args)
    waiter = Waiter(client, args.timeout)
    known = _failures(client, args) if _is_all(args) else None
    is_done = True
    while is_done and (fresh := [id for id in _selected(client, args) if id not in waiter.jobs]):
        is_done = waiter.wait(fresh)
        if args.state is not None:  # It says how they stood when the wait began.
            break
    if not waiter.jobs:
        selection.refuse_empty(client, args)
    if not is_done:
        unfinished = client.job(next(iter(waiter.active())))
        say(f"gave up after {duration.describe(args.timeout)}: {job_text.sentence(unfinished)}")
    ids, code = list(waiter.jobs), waiter.exit_code() if is_done else _TIMED_OUT
    if is_done and known is not None:
        if (failures := _failures(client, args)) is None:  # It has ended, as with its last job.
            failures = known
        else:
            code = 0  # Jobs that the script has canceled do not count.
        counted = [f for f in failures if not f["acknowledged"] or f["id"] in waiter.jobs]
        earlier = [failure for failure in counted if failure["id"] not in waiter.jobs]
        for failure in earlier:
            say(f"{failure['id']} {job_text.VERBS[failure['result']]}: {failure['message']}")
        client.reap(earlier)
        code = max([code, *(failure["exit_code"] for failure in counted)])
        if args.json:  # Their records may have been deleted.
            kept = client.status_many([each["id"] for each in earlier[:MOST_IDS]])
            ids = [job["id"] for job in kept["jobs"]] + ids
    if args.json:
        arguments.print_json({"jobs": selection.in_full(client, ids)})
    return code


def _failures(client: RestClient, args: argparse.Namespace) -> list[FailureView] | None:
    """Return all the failures in a script's instance; None in any other, and once it is ending."""
    if args.user not in (None, "all") and args.user != client.whoami()["user"]:
        return None
    try:
        return client.failures()["failures"]
    except RefusedError as error:
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return None


def _selected(client: RestClient, args: argparse.Namespace) -> list[str]:
    if args.ids:
        return list(dict.fromkeys(args.ids))
    # A tag or a name picks out one piece of work, whose early failures must count too.
    tagged, among = selection.by_tag(args), "active" if _is_all(args) else None
    jobs = client.status_many(**tagged)["jobs"] if tagged else selection.picked(client, args, among)
    own = os.environ.get("SKERRY_JOB_ID")  # A job that waited for itself would never end.
    return [job["id"] for job in jobs if job["id"] != own]


def _is_all(args: argparse.Namespace) -> bool:
    return bool(args.all) and not selection.given_filters(args).keys() - {"user"}


class Waiter:
    """Waits for jobs, reports warnings and bad ends, and shows its progress on a terminal."""

    def __init__(self, client: RestClient, timeout: float = math.inf) -> None:
        self.jobs: dict[str, JobStatusView] = {}
        self._client = client
        self._deadline = time.monotonic() + timeout
        self._on_terminal = bool(sys.stderr) and sys.stderr.isatty()

    def wait(self, ids: Sequence[str]) -> bool:
        """Wait for the jobs, and return whether all ended in time."""
        # Looking all up first reports a wrong id now, rather than after the others have ended.
        self._record(selection.statuses(self._client, ids))
        while active := self.active()[:MOST_IDS]:
            if time.monotonic() >= self._deadline:
                return False
            status = self._poll(active)
            if status["unknown"]:
                raise SkerryError(f"{status['unknown'][0]} ended, and its record has been deleted")
            self._record(status["jobs"])
        self._client.reap(self.jobs[job_id] for job_id in ids)
        return True

    def active(self) -> list[str]:
        return [job_id for job_id, job in self.jobs.items() if job["state"] != "INACTIVE"]

    def exit_code(self) -> int:
        return max(map(job_text.exit_code, self.jobs.values()), default=0)

    def _poll(self, active: list[str]) -> WaitedView:
        pause = _TERMINAL_POLL_SECONDS if self._on_terminal else _POLL_SECONDS
        pause = min(max(pause, len(active) / _JOBS_A_SECOND), self._deadline - time.monotonic())
        self._show(self._progress())
        try:
            return self._client.wait_many(active, timeout=pause)
        except UnreachableError:  # The daemon may be away for much longer than a poll lasts.
            left = self._deadline - time.monotonic()
            return self._client.wait_many(active, until="any", timeout=left)
        finally:
            self._show("")

    def _record(self, statuses: list[JobStatusView]) -> None:
        self.jobs |= {job["id"]: job for job in statuses}
        selection.report_ends(self._client, statuses)

    def _progress(self) -> str:
        counts = Counter(job["result"] or job_text.is_pending(job) for job in self.jobs.values())
        waiting, running = counts.pop(True, 0), counts.pop(False, 0)
        ended, bad = counts.total(), counts.total() - counts["COMPLETED"]
        badly = f" ({bad:,} badly)" if bad else ""
        active = f"{running:,} running, {waiting:,} waiting"
        return f"{ended:,} of {len(self.jobs):,} ended{badly}, {active}"

    def _show(self, line: str) -> None:
        if self._on_terminal and len(self.jobs) > 1:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def _only(stream: StreamName) -> Option:
    help = f"print only the job's {stream}, on stdout (default: both, each on its own stream)"
    return Option(f"--{stream}", help, dest="only", action="store_const", const=stream)


@command(
    JOB,
    Option("-f --follow", "go on until the job has ended"),
    Option(
        "-n --tail N",
        "begin with each stream's last N lines (default: all)",
        arguments.whole_number,
    ),
    one_of(_only("stdout"), _only("stderr")),
)
def logs(args: argparse.Namespace) -> int:
    client = RestClient(args.url, on_outage=say)
    both: dict[StreamName, int] = {"stdout": STDOUT, "stderr": STDERR}
    streams = {args.only: STDOUT} if args.only else both
    redirected = []

    def copy(stream: StreamName) -> None:
        to = streams[stream]
        if elsewhere := copy_output(client, args.id, stream, to, args.follow, args.tail):
            redirected.append(stream)
            say(elsewhere)

    if args.follow:
        in_parallel(*(partial(copy, stream) for stream in streams))
    else:
        for stream in streams:
            copy(stream)
    job_text.stderr_warnings.report_jobs([client.job(args.id)])  # Some output may be missing.
    return 1 if len(redirected) == len(streams) else 0


@command(
    Option("ids ID", "only these jobs, from submission to end", arguments.job_id, nargs="*"),
    Option("--tag TAG", "only jobs with this tag"),
    selection.USER,
    Option("--event NAME", "only these, such as start,clean", action="append", default=[]),
    INSTANCE,
    Option("--tree", "with those of nested jobs"),
    Option("--since WHEN", "now, start or a `cursor` from --json (default: now; with ids, start)"),
    Option("--no-follow", "print what is on record, by default from the start, and stop"),
    Option("--json", "print one JSON object a line"),
)
def events(args: argparse.Namespace) -> None:
    if args.ids and (args.tag or args.user or args.tree):
        args.usage_error(
            "ids go without --tag, --user and --tree; --instance ID looks inside a job"
        )
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    names = [name for text in args.event for name in text.split(",")]
    statuses = selection.statuses(client, args.ids)
    active = {job["id"] for job in statuses if job["state"] != "INACTIVE"}
    follow = not args.no_follow and (bool(active) or not args.ids)
    stream = EventStream(
        client,
        args.since or ("now" if follow and not args.ids else "start"),
        jobs=args.ids,
        tag=args.tag,
        user=arguments.user(args),
        names=[*names, "clean"] if names and args.ids else names,
        tree=args.tree,
        follow=follow,
    )
    with closing(stream):
        for event in stream:
            if not names or event["name"] in (*names, "gap"):
                resumable = {**event, "cursor": stream.cursor}
                print(json.dumps(resumable) if args.json else _event_line(event), flush=True)
            if event["name"] == "clean" and event["job"] in active:
                active.remove(event["job"])
                if not active and follow:
                    break


def _event_line(event: AnyEvent) -> str:
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["timestamp"]))
    if event["job"] is None:
        return printable(f"{moment}  {event['name']}  {event.get('message', '')}".rstrip())
    context = event["context"].items()
    details = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in context)
    if event["name"] == "clean":
        reason = event.get("reason")
        details = f"{event['result']}: {reason['message']}" if reason else f"{event['result']}"
    line = f"{moment}  {event['job']}  {event['job_name']}  {event['name']}  {details}"
    return printable(line).rstrip()
