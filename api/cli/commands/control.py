"""The commands that change jobs: `cancel`, `kill`, `hold`, `release`, `update`, `acknowledge`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient, batches
from skerry.api.client.transport import RefusedError
from skerry.api.text import arguments, counted, job_text, say
from skerry.api.text.arguments import URGENCY, Option, command, group
from skerry.jobspec import duration, jobid, signals

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import JobStatusView, StatusesView

_LIMIT_HELP = f"{arguments.TIME_LIMIT_HELP}; +TIME adds to it (default: as it is)"


class _Tally:
    """Makes calls that change many jobs, says which jobs are refused, and counts both kinds."""

    def __init__(self, client: RestClient, verb: str, call: Callable[..., StatusesView]) -> None:
        """`verb`, such as "held", is also the key of the reply's count."""
        self._client, self._verb, self._call = client, verb, call
        self._changed = self._refused = 0
        self.accepted: list[JobStatusView] = []

    def by_ids(self, ids: Sequence[str]) -> None:
        """Change all that may be changed."""
        for some in batches(ids):
            try:
                self._count(self._call(some))
            except RefusedError as error:
                if not (forbidden := set(error.problem.get("forbidden", ()))):
                    raise
                for job in selection.in_full(self._client, error.problem["forbidden"]):
                    whose = f"job {job['id']} belongs to {job['user']}"
                    self.refuse(f"{whose}, so it was not {self._verb}")
                self._count(self._call([job_id for job_id in some if job_id not in forbidden]))

    def by_tag(self, args: argparse.Namespace) -> bool:
        """Let the daemon pick the jobs, if it can. Return whether it could."""
        if tagged := selection.by_tag(args):
            self._count(self._call(**tagged))
        return bool(tagged)

    def _count(self, reply: StatusesView) -> None:
        count = reply.get(self._verb)
        assert isinstance(count, int), f"the reply does not say how many were {self._verb}"
        self._changed += count
        for job in reply["jobs"]:
            if "refusal" in job:
                self.refuse(job["refusal"])
            else:
                self.accepted.append(job)
        for job_id in reply["unknown"]:
            self.refuse(selection.no_such_job(job_id))

    def refuse(self, why: str) -> None:
        say(why)
        self._refused += 1

    def conclude(self, args: argparse.Namespace, needed: str | None = None) -> int:
        """Return the exit code. A selection of which no job is as `needed` is an error."""
        if not args.ids:
            if needed and not (self._changed or self._refused):
                selection.refuse_empty(self._client, args, needed)
            say(f"{self._verb} {counted(self._changed, 'job')}")
        return 1 if self._refused else 0


@command(
    *selection.OPTIONS,
    Option("-m --message TEXT", "why, for the jobs' reason, which all can read (default: none)"),
)
def cancel(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    tally = _Tally(client, "canceled", partial(client.cancel_many, message=args.message))
    if args.ids:
        tally.by_ids(args.ids)
    elif not tally.by_tag(args):
        # Waiting jobs go first, or they would start on what the running ones give up.
        jobs = sorted(selection.picked(client, args, "active"), key=job_text.is_pending)
        if not jobs:  # Jobs that have ended need no cancel, unless they are what was asked for.
            selection.refuse_empty(client, args, args.state and "active")
        tally.by_ids([job["id"] for job in reversed(selection.sparing_on_end(args, jobs))])
    return tally.conclude(args)


@command(
    *selection.OPTIONS,
    Option("-s --signal SIGNAL", "a name or number (default: TERM)", signals.parse, default="TERM"),
)
def kill(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    tally = _Tally(client, "signaled", partial(client.signal_many, signal=args.signal))
    return _change(args, client, tally, "running")


@command(*selection.OPTIONS)
def acknowledge(args: argparse.Namespace) -> None:
    client = selection.client_for(args)
    failed = [] if args.ids else selection.picked(client, args, "failed,timeout,canceled")
    if not (args.ids or failed):
        selection.refuse_empty(client, args)
    for job_id in args.ids or [job["id"] for job in failed]:
        client.acknowledge(job_id)


@command(*selection.OPTIONS)
def hold(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    return _change(args, client, _Tally(client, "held", client.hold_many), "pending")


def _time_limit(text: str) -> float | str:
    return f"+{duration.parse_addition(text)}s" if text[:1] == "+" else duration.parse_limit(text)


@command(
    *selection.OPTIONS,
    group("changes", URGENCY, Option("-t --time-limit TIME", _LIMIT_HELP, _time_limit)),
)
def update(args: argparse.Namespace) -> int:
    if args.urgency is None and args.time_limit is None:
        args.usage_error("give --urgency or -t")
    client = selection.client_for(args)
    call = partial(client.update_many, urgency=args.urgency, duration=args.time_limit)
    tally = _Tally(client, "updated", call)
    code = _change(args, client, tally, "active" if args.urgency is None else "pending")
    job_text.stderr_warnings.report_jobs(job for job in tally.accepted if job["state"] == "RUN")
    return code


def _change(args: argparse.Namespace, client: RestClient, tally: _Tally, among: str) -> int:
    if args.ids:
        tally.by_ids(args.ids)
    elif not tally.by_tag(args):
        # Holding the head of the queue first would let the others start in its place.
        jobs = selection.picked(client, args, "pending,run" if among == "active" else among)
        tally.by_ids([job["id"] for job in reversed(selection.sparing_on_end(args, jobs))])
    return tally.conclude(args, among)


@command(*selection.OPTIONS)
def release(args: argparse.Namespace) -> int:
    client = selection.client_for(args)
    tally = _Tally(client, "released", client.release_many)
    if args.ids:
        is_restored = client.jobs(1, state="unconfirmed", tree="true")["jobs"]
        tally.by_ids(args.ids)
        # Confirming a restored job leaves an older hold, which only --all is to keep.
        for ids in batches([job["id"] for job in tally.accepted] if is_restored else ()):
            client.release_many(ids)
        return tally.conclude(args)
    unconfirmed = selection.picked(client, args, "unconfirmed", tree="true")
    if unconfirmed or not tally.by_tag(args):
        jobs = {job["id"]: job for job in selection.picked(client, args, "held") + unconfirmed}
        ids = []
        for job_id in sorted(jobs, key=jobid.decode):
            # A restore may have lost the result of a job that it depends on.
            reason = jobs[job_id]["reason"]
            if reason and reason["code"] == "restored" and "job" in reason:
                tally.refuse(f"{job_id}: {reason['message']}")
            else:
                ids.append(job_id)
        tally.by_ids(ids)
    return tally.conclude(args, "held")
