import argparse
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from http import HTTPStatus

from skerry.api.cli import selection
from skerry.api.cli.attach import stand_by
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError, UnreachableError
from skerry.api.text import arguments, job_text, say
from skerry.jobspec import duration
from skerry.jobspec.errors import SkerryError

_TIMED_OUT = 124  # as timeout(1)
_LOOK_SECONDS, _TERMINAL_LOOK_SECONDS = 5.0, 0.5  # between reports; the end is seen at once
_JOBS_A_SECOND = 10_000  # Each look lists every job that is left, so many are looked at less often.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--timeout",
        type=arguments.parsed_by(duration.parse),
        default=math.inf,
        metavar="TIME",
        help=f"give up after this long, such as 90s or 2h, and exit {_TIMED_OUT}",
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    stand_by()
    client = selection.client_for(args)
    waiter = Waiter(client, args.timeout)
    known = _failures(client, args) if _is_all(args) else None
    is_done = True
    while is_done and (fresh := [each for each in _ids(client, args) if each not in waiter.jobs]):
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
            say(job_text.sentence(failure | {"state": "INACTIVE", "reason": failure}))
        client.reap(earlier)
        code = max([code, *(failure["exit_code"] for failure in counted)])
        if args.json:  # Their records may have been deleted.
            kept = client.status_many([each["id"] for each in earlier[: selection.MOST_IDS]])
            ids = [job["id"] for job in kept["jobs"]] + ids
    if args.json:
        arguments.print_json({"jobs": selection.in_full(client, ids)})
    return code


def _failures(client: RestClient, args: argparse.Namespace) -> list[Json] | None:
    """Those of the whole life of a script's instance. None in any other, and once it is ending."""
    if args.user not in (None, "all") and args.user != client.whoami()["user"]:
        return None
    try:
        failures: list[Json] | None = client.failures()["failures"]
    except RefusedError as error:
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return None
    return failures


def _ids(client: RestClient, args: argparse.Namespace) -> list[str]:
    if args.ids:
        return list(dict.fromkeys(args.ids))
    # A tag or a name picks out one piece of work, whose early failures must count too.
    if tagged := selection.by_tag(args):
        jobs = client.status_many(**tagged)["jobs"]
    else:
        jobs = selection.picked(client, args, "active" if _is_all(args) else None)
    own = os.environ.get("SKERRY_JOB_ID")  # A job that waited for itself would never end.
    return [job["id"] for job in jobs if job["id"] != own]


def _is_all(args: argparse.Namespace) -> bool:
    return bool(args.all) and not arguments.filters(args).keys() - {"user"}


class Waiter:
    """Tells of warnings and of jobs that end badly and, on a terminal, keeps a line of progress."""

    def __init__(self, client: RestClient, timeout: float = math.inf) -> None:
        self.jobs: dict[str, Json] = {}  # each one's status
        self._client = client
        self._deadline = time.monotonic() + timeout
        self._on_terminal = bool(sys.stderr) and sys.stderr.isatty()

    def wait(self, ids: Sequence[str]) -> bool:
        """Whether all ended in time."""
        # Looking all up first reports a wrong id now, rather than after the others have ended.
        self._take(selection.statuses(self._client, ids))
        while active := self.active()[: selection.MOST_IDS]:
            if time.monotonic() >= self._deadline:
                return False
            status = self._look(active)
            if status["unknown"]:
                raise SkerryError(f"{status['unknown'][0]} ended, and its record has been deleted")
            self._take(status["jobs"])
        self._client.reap(self.jobs[job_id] for job_id in ids)
        return True

    def active(self) -> list[str]:
        return [job_id for job_id, job in self.jobs.items() if job["state"] != "INACTIVE"]

    def exit_code(self) -> int:
        return max(map(job_text.exit_code, self.jobs.values()), default=0)

    def _look(self, active: list[str]) -> Json:
        pause = _TERMINAL_LOOK_SECONDS if self._on_terminal else _LOOK_SECONDS
        pause = min(max(pause, len(active) / _JOBS_A_SECOND), self._deadline - time.monotonic())
        self._show(self._progress())
        try:
            return self._client.wait_many(active, timeout=pause)
        except UnreachableError:  # The daemon may be away for much longer than a look lasts.
            left = self._deadline - time.monotonic()
            return self._client.wait_many(active, until="any", timeout=left)
        finally:
            self._show("")

    def _take(self, statuses: list[Json]) -> None:
        self.jobs |= {job["id"]: job for job in statuses}
        selection.tell_of(self._client, statuses)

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
