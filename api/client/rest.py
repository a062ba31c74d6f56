"""The whole REST API, a method for each route. The stream of events is in `events`."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from skerry.api.client import address
from skerry.api.client.transport import RefusedError, Reply, Request, Transport, UnreachableError
from skerry.api.submit import Document
from skerry.api.text.job_text import has_ended_badly
from skerry.jobspec import jobid

if TYPE_CHECKING:
    from http.client import HTTPResponse

    from skerry.api.text.job_text import AnyJob
    from skerry.scheduler.model.views import access, nodes
    from skerry.scheduler.model.views import jobs as views
    from skerry.scheduler.model.views.queues import QueuesView, UsageKey, UsageReportView

StreamName = Literal["stdout", "stderr"]
Until = Literal["all", "any"]

MOST_IDS = 100_000  # in the body of one call
PAGE = 1000  # the most that the daemon lists at once
_LONG_POLL = 30.0  # below the idle limit of common proxies
_FRUITLESS_READS = 3
FILE_PIECE = 8 << 20  # bytes of a kept file that are held at once


class RestClient:
    """Calls the daemon, and returns its replies as they are. Threads may share one.

    Once the daemon has answered, calls that may be repeated wait `patience` seconds for it to
    restart, and `on_outage` is told. `instance` is a job whose nested instance is meant.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        on_outage: Callable[[str], None] | None = None,
        *,
        instance: str | None = None,
        patience: float | None = None,
        timeout: float = 120.0,  # of silence; a large submission is answered once it is on disk
    ) -> None:
        self.transport = Transport(address.resolve(url, token), timeout, patience, on_outage)
        self.where = {"instance": instance}

    def submit(
        self,
        jobspec: Document,
        urgency: int | None = None,
        tags: Sequence[str] = (),
        key: str | None = None,
    ) -> views.JobView:
        return self._submit(Request("POST", "/v1/jobs", body=jobspec), urgency, tags, key)

    def submit_bulk(
        self, bulk: Document, urgency: int | None, tags: Sequence[str], key: str | None = None
    ) -> views.SubmittedView:
        """Submit all of `{"jobspecs": [...]}` or `{"jobspec": ..., "copies": n}`, or none."""
        body = _given(**bulk)
        return self._submit(Request("POST", "/v1/jobs/bulk", body=body), urgency, tags, key)

    def fit(
        self, jobspecs: Sequence[Document], urgency: int | None = None, **grouping: object
    ) -> views.FitView:
        """Ask whether the jobs would start now. `grouping` is that of a bulk submission."""
        query, body = {**self.where, "urgency": urgency}, _given(jobspecs=jobspecs, **grouping)
        return self.transport.call(Request("POST", "/v1/fit", query, body))

    def job(self, job_id: str, wait: float | None = None) -> views.JobView:
        """Return the job, after giving it `wait` seconds (a minute at most) to end."""
        return self.transport.call(Request("GET", _job_path(job_id), {"wait": wait}))

    def jobs(
        self, limit: int | None = None, /, **filters: str | Sequence[str] | None
    ) -> views.JobPageView:
        """Return the newest `limit` jobs that match, or all, as one page."""
        jobs: list[views.JobView] = []
        cursor = None
        while True:
            size = PAGE if limit is None else min(PAGE, limit - len(jobs))
            query = {**self.where, **filters, "limit": size, "cursor": cursor}
            page: views.JobPageView = self.transport.call(Request("GET", "/v1/jobs", query))
            jobs += page["jobs"]
            cursor = page["next"]
            if cursor is None or len(jobs) == limit:
                return {**page, "jobs": jobs}

    def wait(self, job_id: str, timeout: float = math.inf) -> views.JobView:
        """Return the job once it is inactive, or as it stands after `timeout` seconds."""
        path, deadline = _job_path(job_id), time.monotonic() + timeout
        while True:
            query = {"wait": _poll_seconds(deadline)}
            job: views.JobView = self.transport.call(Request("GET", path, query), deadline)
            if job["state"] == "INACTIVE" or time.monotonic() >= deadline:
                return job

    def read(self, job_id: str, key: Literal["jobspec", "R", "eventlog", "processes"]) -> bytes:
        """Return one of the job's documents, unparsed."""
        request = Request[bytes]("GET", f"{_job_path(job_id)}/{key}")
        return self.transport.with_retries(lambda: self.transport.read(request))

    def jobspec(self, job_id: str) -> Document:
        return dict(json.loads(self.read(job_id, "jobspec")))

    def output(
        self, job_id: str, stream: StreamName, follow: bool = False, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yield the job's output so far or, with `follow`, until the job is inactive.

        With `tail`, it begins so many lines before the present end.
        """
        path = f"{_job_path(job_id)}/{stream}"
        offset = fruitless_reads = 0

        def note_start(reply: HTTPResponse) -> None:
            nonlocal offset, tail
            offset, tail = int(reply.getheader("X-Offset", offset)), None

        while True:
            query = {"offset": offset, "follow": "true" if follow else None, "tail": tail}
            request = Request[bytes]("GET", path, query)
            try:
                for chunk in self.transport.stream(request, on_reply=note_start):
                    offset += len(chunk)
                    fruitless_reads = 0
                    yield chunk
                return
            except UnreachableError:
                if fruitless_reads == _FRUITLESS_READS or not self.transport.has_answered:
                    raise
            # This waits out a restart. Proxies cut off a silent job's stream again and again, so
            # only the reads of an ended job are counted.
            fruitless_reads += self.job(job_id, wait=0.25)["state"] == "INACTIVE"

    def files(self, job_id: str, limit: int | None = None) -> views.KeptFilesView:
        return self.transport.call(Request("GET", f"{_job_path(job_id)}/files", {"limit": limit}))

    def file(self, job_id: str, path: str, offset: int, *, onward: bool = False) -> bytes:
        """Return a kept file's next FILE_PIECE bytes. With `onward`, later files fill them up."""
        route = f"{_job_path(job_id)}/files/{quote(path, errors='replace')}"
        query = {"offset": offset, "length": FILE_PIECE, "onward": "true" if onward else None}
        return self.transport.with_retries(
            lambda: self.transport.read(Request("GET", route, query))
        )

    def attempts(self, job_id: str) -> views.AttemptsView:
        return self.transport.call(Request("GET", f"{_job_path(job_id)}/attempts"))

    def processes(self, job_id: str) -> views.ProcessesView:
        return self.transport.call(Request("GET", f"{_job_path(job_id)}/processes"))

    def acknowledge(self, job_id: str) -> views.JobView:
        return self.transport.call(Request("POST", f"{_job_path(job_id)}/acknowledge"))

    def hold(self, job_id: str) -> views.JobView:
        return self.transport.call(Request("POST", f"{_job_path(job_id)}/hold"))

    def release(self, job_id: str) -> views.JobView:
        return self.transport.call(Request("POST", f"{_job_path(job_id)}/release"))

    def update(
        self, job_id: str, urgency: int | None, duration: float | str | None
    ) -> views.JobView:
        body, headers = _update(urgency, duration), _keyed()
        return self.transport.call(Request("PATCH", _job_path(job_id), body=body, headers=headers))

    def signal(self, job_id: str, signal: str | int) -> views.JobView:
        return self._signal(Request("POST", f"{_job_path(job_id)}/signal", body={"signal": signal}))

    def status_many(
        self, ids: Sequence[str] | None = None, *, tag: str | None = None, user: str | None = None
    ) -> views.StatusesView:
        """Return statuses by id, or by a tag of the caller's jobs or `user`'s ("*" is all)."""
        body = _given(ids=ids, tag=tag, user=user)
        return self.transport.call(Request("POST", "/v1/jobs/status", self.where, body))

    def wait_many(
        self,
        ids: Sequence[str] | None = None,
        *,
        tag: str | None = None,
        until: Until = "all",
        timeout: float = math.inf,
    ) -> views.WaitedView:
        """Return the jobs' statuses once all or any have ended, or after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            body = _given(ids=ids, tag=tag, until=until, timeout=_poll_seconds(deadline))
            request: Request[views.WaitedView] = Request("POST", "/v1/jobs/wait", self.where, body)
            reply = self.transport.call(request, deadline)
            if reply["done"] or time.monotonic() >= deadline:
                return reply

    def cancel_many(
        self,
        ids: Sequence[str] | None = None,
        *,
        tag: str | None = None,
        user: str | None = None,
        message: str | None = None,
    ) -> views.CanceledView:
        body = _given(ids=ids, tag=tag, user=user, message=message)
        return self.transport.call(Request("POST", "/v1/jobs/cancel", self.where, body))

    def signal_many(
        self,
        ids: Sequence[str] | None = None,
        *,
        tag: str | None = None,
        user: str | None = None,
        signal: str | int,
    ) -> views.SignaledView:
        body = _given(ids=ids, tag=tag, user=user, signal=signal)
        return self._signal(Request("POST", "/v1/jobs/signal", self.where, body))

    def hold_many(
        self, ids: Sequence[str] | None = None, *, tag: str | None = None, user: str | None = None
    ) -> views.HeldView:
        body = _given(ids=ids, tag=tag, user=user)
        return self.transport.call(Request("POST", "/v1/jobs/hold", self.where, body))

    def release_many(
        self, ids: Sequence[str] | None = None, *, tag: str | None = None, user: str | None = None
    ) -> views.ReleasedView:
        body = _given(ids=ids, tag=tag, user=user)
        return self.transport.call(Request("POST", "/v1/jobs/release", self.where, body))

    def update_many(
        self,
        ids: Sequence[str] | None = None,
        *,
        tag: str | None = None,
        user: str | None = None,
        urgency: int | None = None,
        duration: float | str | None = None,
    ) -> views.UpdatedView:
        body = _given(ids=ids, tag=tag, user=user) | _update(urgency, duration)
        return self.transport.call(Request("POST", "/v1/jobs/update", self.where, body, _keyed()))

    def has_tag(self, tag: str) -> bool:
        """Return whether any job has the tag. Calls about many jobs refuse one that none has."""
        return bool(self.jobs(1, tag=tag)["jobs"])

    def failures(self) -> views.FailuresView:
        return self.transport.call(Request("GET", "/v1/instance/failures", self.where))

    def reap(self, jobs: Iterable[AnyJob | views.FailureView]) -> None:
        """Say that the caller has been handed these jobs, so that they do not fail its script."""
        for ids in batches([job["id"] for job in jobs if has_ended_badly(job)], PAGE):
            with suppress(RefusedError, UnreachableError):  # Then they fail the script, by name.
                body = {"ids": ids}
                self.transport.call(Request("POST", "/v1/instance/failures/reap", body=body))

    def instance(self) -> nodes.InstanceView:
        return self.transport.call(Request("GET", "/v1/instance", self.where))

    def queues(self) -> QueuesView:
        return self.transport.call(Request("GET", "/v1/queues", self.where))

    def usage(
        self, since: float | None, until: float | None, user: str | None, by: UsageKey
    ) -> UsageReportView:
        query = {**self.where, "since": since, "until": until, "user": user, "by": by}
        return self.transport.call(Request("GET", "/v1/usage", query))

    def resources(self) -> nodes.ResourceListingView:
        return self.transport.call(Request("GET", "/v1/resources", self.where))

    def resources_as(self, form: Literal["R", "jgf"]) -> Document:
        """Return the resources in one of Flux's formats."""
        return self.transport.call(Request("GET", "/v1/resources", {**self.where, "format": form}))

    def node(self, node: str) -> nodes.NodeWithJobsView:
        return self.transport.call(Request("GET", _node_path(node), self.where))

    def whoami(self) -> access.CallerView:
        return self.transport.call(Request("GET", "/v1/whoami"))

    def jobspec_schema(self) -> Document:
        return self.transport.call(Request("GET", "/v1/schema/jobspec"))

    def metrics(self) -> str:
        request = Request[bytes]("GET", "/metrics")
        return self.transport.with_retries(lambda: self.transport.read(request)).decode()

    def is_alive(self) -> bool:
        try:
            self.transport.read(Request[bytes]("GET", "/healthz"))
        except UnreachableError:
            return False
        return True

    # An admin's calls are made once, and never repeated.

    def drain(self, node: str, reason: str) -> nodes.NodeView:
        body = _given(reason=reason or None)
        return self.transport.call_once(Request("POST", f"{_node_path(node)}/drain", body=body))

    def undrain(self, node: str) -> nodes.NodeView:
        return self.transport.call_once(Request("POST", f"{_node_path(node)}/undrain"))

    def rescan(self, node: str) -> nodes.NodeView:
        return self.transport.call_once(Request("POST", f"{_node_path(node)}/rescan"))

    def remove_node(self, node: str) -> nodes.NodeView:
        return self.transport.call_once(Request("DELETE", _node_path(node)))

    def backup(self) -> Iterator[bytes]:
        return self.transport.stream(Request("GET", "/v1/backup"))

    def create_token(
        self, user: str, role: str = "user", label: str | None = None, lifetime: str | None = None
    ) -> access.NewTokenView:
        body = {"user": user, "role": role, "label": label, "lifetime": lifetime}
        return self.transport.call_once(Request("POST", "/v1/tokens", body=body))

    def tokens(self) -> access.TokensView:
        return self.transport.call_once(Request("GET", "/v1/tokens"))

    def confirm_token(self, token_id: int) -> access.TokenView:
        return self.transport.call_once(Request("POST", f"/v1/tokens/{token_id:d}/confirm"))

    def revoke_token(self, token_id: int) -> access.TokenView:
        return self.transport.call_once(Request("DELETE", f"/v1/tokens/{token_id:d}"))

    def _submit(
        self, request: Request[Reply], urgency: int | None, tags: Sequence[str], key: str | None
    ) -> Reply:
        query = {**self.where, "urgency": urgency, "tag": tags}
        request = request._replace(query=query, headers=_keyed(key))
        return self.transport.with_retries(lambda: self.transport.call_once(request), submits=True)

    def _signal(self, request: Request[Reply]) -> Reply:
        """Wait for the daemon, but send the request only once: a second signal may end a job."""
        self.whoami()
        try:
            return self.transport.call_once(request)
        except UnreachableError as error:
            raise UnreachableError(f"{error}; the signal may have been sent") from error


def batches(ids: Sequence[str], size: int = MOST_IDS) -> Iterator[Sequence[str]]:
    """Cut a list of ids into pieces that one call can take."""
    return (ids[start : start + size] for start in range(0, len(ids), size))


def _poll_seconds(deadline: float) -> float:
    return round(min(max(0.0, deadline - time.monotonic()), _LONG_POLL), 3)


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _keyed(key: str | None = None) -> dict[str, str]:
    """Return the header with which a request does no harm if it is sent again."""
    return {"Idempotency-Key": os.urandom(16).hex() if key is None else quote(key)}


def _update(urgency: int | None, duration: float | str | None) -> dict[str, object]:
    return _given(urgency=urgency, duration="inf" if duration == math.inf else duration)


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{jobid.encode(jobid.decode(job_id))}"


def _node_path(node: str) -> str:
    return f"/v1/nodes/{quote(node, safe='', errors='replace')}"
