"""The whole REST API as plain JSON, for the command line and the adapters.

It is on the standard library alone, so that it loads quickly. The public client, with typed
results, is built on it in `library`.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from skerry.api.client import address
from skerry.api.client.events import EventStream
from skerry.api.client.retry import PatientCaller
from skerry.api.client.transport import Json, RefusedError, Request, Transport, UnreachableError
from skerry.jobspec import jobid

__all__ = ["EventStream", "Json", "RefusedError", "RestClient", "StreamName", "UnreachableError"]

StreamName = Literal["stdout", "stderr"]

_LONG_POLL = 30.0  # below the idle limit of common proxies
_FRUITLESS_READS = 3
_PAGE = 1000  # the most that the daemon lists at once


class RestClient:
    """Threads may share one.

    Calls about jobs ride out a restart of a daemon that this client has reached before, and
    `on_outage` is told when they begin to. With no daemon from the outset, they fail at once.
    `instance` is a job whose nested instance is meant, instead of the caller's own.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        on_outage: Callable[[str], None] | None = None,
        *,
        instance: str | None = None,
        patience: float | None = None,
    ) -> None:
        self._transport = Transport(address.resolve(url, token))
        self._patient = PatientCaller(self._transport, on_outage, patience)
        self._where = {"instance": instance}

    def submit(
        self,
        jobspec: Json,
        urgency: int | None = None,
        tags: Sequence[str] = (),
        key: str | None = None,
    ) -> Json:
        return self._submit("/v1/jobs", jobspec, urgency, tags, key)

    def submit_bulk(
        self,
        bulk: Json,
        urgency: int | None = None,
        tags: Sequence[str] = (),
        key: str | None = None,
    ) -> Json:
        """Submits all of `{"jobspecs": [...]}` or `{"jobspec": ..., "copies": n}`, or none."""
        return self._submit("/v1/jobs/bulk", bulk, urgency, tags, key)

    def job(self, job_id: str, wait: float | None = None) -> Json:
        """The job, after giving it `wait` seconds (a minute at most) to end."""
        return self._patient.call(Request("GET", _job_path(job_id), {"wait": wait}))

    def jobs(
        self,
        limit: int | None = None,
        /,
        **filters: str | Sequence[str] | None,
    ) -> Json:
        """The newest `limit` jobs that match, or all, as one page."""
        jobs: list[Json] = []
        cursor = None
        while True:
            size = _PAGE if limit is None else min(_PAGE, limit - len(jobs))
            query = {**self._where, **filters, "limit": size, "cursor": cursor}
            page = self._patient.call(Request("GET", "/v1/jobs", query))
            jobs += page["jobs"]
            cursor = page["next"]
            if cursor is None or len(jobs) == limit:
                return {**page, "jobs": jobs}

    def wait(self, job_id: str, timeout: float = math.inf) -> Json:
        """The job once it is inactive, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            query = {"wait": round(min(left, _LONG_POLL), 3)}
            job = self._patient.call(Request("GET", _job_path(job_id), query), deadline)
            if job["state"] == "INACTIVE" or time.monotonic() >= deadline:
                return job

    def read(self, job_id: str, part: Literal["jobspec", "R", "eventlog", "processes"]) -> bytes:
        request = Request("GET", f"{_job_path(job_id)}/{part}")
        return self._patient.riding_out(lambda: b"".join(self._transport.stream(request)))

    def output(self, job_id: str, stream: StreamName, follow: bool = False) -> Iterator[bytes]:
        """The job's output so far or, with `follow`, until the job is inactive."""
        path = f"{_job_path(job_id)}/{stream}"
        offset = fruitless_reads = 0
        while True:
            query = {"offset": offset, "follow": "true" if follow else None}
            try:
                for chunk in self._transport.stream(Request("GET", path, query, timeout=None)):
                    offset += len(chunk)
                    fruitless_reads = 0
                    yield chunk
                return
            except UnreachableError:
                if fruitless_reads == _FRUITLESS_READS or not self._transport.has_answered:
                    raise
            # This waits out a restart. Proxies cut off a silent job's stream again and again, so
            # only the reads of an ended job are counted.
            fruitless_reads += self.job(job_id, wait=0.25)["state"] == "INACTIVE"

    def cancel(self, job_id: str) -> Json:
        return self._patient.call(Request("POST", f"{_job_path(job_id)}/cancel"))

    def acknowledge(self, job_id: str) -> Json:
        return self._patient.call(Request("POST", f"{_job_path(job_id)}/acknowledge"))

    def hold(self, job_id: str) -> Json:
        return self._patient.call(Request("POST", f"{_job_path(job_id)}/hold"))

    def release(self, job_id: str) -> Json:
        return self._patient.call(Request("POST", f"{_job_path(job_id)}/release"))

    def update(
        self, job_id: str, urgency: int | None = None, duration: float | str | None = None
    ) -> Json:
        body = _given(urgency=urgency, duration="inf" if duration == math.inf else duration)
        return self._patient.call(Request("PATCH", _job_path(job_id), body=body))

    def attempts(self, job_id: str) -> Json:
        return self._patient.call(Request("GET", f"{_job_path(job_id)}/attempts"))

    def status_many(
        self, ids: Sequence[str] | None = None, *, tag: str | None = None, user: str | None = None
    ) -> Json:
        """`{"jobs": [{"id", "state", "result", "exit_code"}], "unknown": [ids]}`.

        A tag means the caller's own jobs, or those of `user`; "*" is everyone.
        """
        body = _given(ids=ids, tag=tag, user=user)
        return self._patient.call(Request("POST", "/v1/jobs/status", self._where, body))

    def wait_many(
        self,
        ids: Sequence[str] | None = None,
        *,
        tag: str | None = None,
        user: str | None = None,
        until: Literal["all", "any"] = "all",
        timeout: float = math.inf,
    ) -> Json:
        """As `status_many`, with `done`, which is false if `timeout` seconds were not enough."""
        deadline = time.monotonic() + timeout
        while True:
            left = round(min(max(0.0, deadline - time.monotonic()), _LONG_POLL), 3)
            body = _given(ids=ids, tag=tag, user=user, until=until, timeout=left)
            status = self._patient.call(
                Request("POST", "/v1/jobs/wait", self._where, body), deadline
            )
            if status["done"] or time.monotonic() >= deadline:
                return status

    def cancel_many(
        self, ids: Sequence[str] | None = None, *, tag: str | None = None, user: str | None = None
    ) -> Json:
        """As `status_many`, with `canceled`: how many were still active."""
        body = _given(ids=ids, tag=tag, user=user)
        return self._patient.call(Request("POST", "/v1/jobs/cancel", self._where, body))

    def events(
        self,
        since: str = "now",
        *,
        jobs: Sequence[str] = (),
        tag: str | None = None,
        user: str | None = None,
        names: Sequence[str] = (),
        tree: bool = False,
        follow: bool = True,
    ) -> EventStream:
        """What happens from this call on, or since "start" or an earlier stream's cursor."""
        filters = {"job": jobs, "tag": tag, "user": user, "name": names, "tree": tree or None}
        query = {**self._where, **filters, "follow": None if follow else "false"}
        return EventStream(self._transport, query, since, self._patient.riding_out)

    def fit(
        self, jobspecs: Sequence[Json], urgency: int | None = None, ties: Json | None = None
    ) -> Json:
        """`ties` are `together` or `max_running`, as in `submit_bulk`."""
        query, body = {**self._where, "urgency": urgency}, {"jobspecs": jobspecs, **(ties or {})}
        return self._patient.call(Request("POST", "/v1/fit", query, body))

    def resources(self, form: Literal["R", "jgf"] | None = None) -> Json:
        return self._patient.call(Request("GET", "/v1/resources", {**self._where, "format": form}))

    def node(self, node: str) -> Json:
        return self._patient.call(Request("GET", _node_path(node), self._where))

    def instance(self) -> Json:
        return self._patient.call(Request("GET", "/v1/instance", self._where))

    def failures(self) -> Json:
        return self._patient.call(Request("GET", "/v1/instance/failures", self._where))

    def reap(self, jobs: Iterable[Json]) -> None:
        """For statuses that a wait hands to its caller, which must deal with the failures."""
        ids = [job["id"] for job in jobs if job["result"] not in (None, "COMPLETED")]
        for first in range(0, len(ids), _PAGE):
            body = {"ids": ids[first : first + _PAGE]}
            with suppress(RefusedError, UnreachableError):  # Then they fail the script, by name.
                self._patient.call(Request("POST", "/v1/instance/failures/reap", body=body))

    def queues(self) -> Json:
        return self._patient.call(Request("GET", "/v1/queues", self._where))

    def usage(
        self,
        since: float | None = None,
        until: float | None = None,
        user: str | None = None,
        by: Literal["user", "queue"] | None = None,
    ) -> Json:
        query = {**self._where, "since": since, "until": until, "user": user, "by": by}
        return self._patient.call(Request("GET", "/v1/usage", query))

    def drain(self, node: str, reason: str | None = None) -> Json:
        body = {"reason": reason} if reason else {}
        return self._transport.call(Request("POST", f"{_node_path(node)}/drain", body=body))

    def undrain(self, node: str) -> Json:
        return self._transport.call(Request("POST", f"{_node_path(node)}/undrain"))

    def rescan(self, node: str) -> Json:
        return self._transport.call(Request("POST", f"{_node_path(node)}/rescan"))

    def remove_node(self, node: str) -> Json:
        return self._transport.call(Request("DELETE", _node_path(node)))

    def backup(self) -> Iterator[bytes]:
        return self._transport.stream(Request("GET", "/v1/backup", timeout=None))

    def whoami(self) -> Json:
        return self._patient.call(Request("GET", "/v1/whoami"))

    def create_token(
        self, user: str, role: str = "user", label: str | None = None, lifetime: str | None = None
    ) -> Json:
        body = {"user": user, "role": role, "label": label, "lifetime": lifetime}
        return self._transport.call(Request("POST", "/v1/tokens", body=body))

    def tokens(self) -> Json:
        return self._transport.call(Request("GET", "/v1/tokens"))

    def confirm_token(self, token_id: int) -> Json:
        return self._transport.call(Request("POST", f"/v1/tokens/{token_id:d}/confirm"))

    def revoke_token(self, token_id: int) -> Json:
        return self._transport.call(Request("DELETE", f"/v1/tokens/{token_id:d}"))

    def _submit(
        self, path: str, body: Json, urgency: int | None, tags: Sequence[str], key: str | None
    ) -> Json:
        # With a key, sending it again after a lost reply returns the same jobs.
        headers = {"Idempotency-Key": os.urandom(16).hex() if key is None else quote(key)}
        query = {**self._where, "urgency": urgency, "tag": tags}
        return self._patient.submit(Request("POST", path, query, body, headers))


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{jobid.encode(jobid.decode(job_id))}"


def _node_path(node: str) -> str:
    return f"/v1/nodes/{quote(node, safe='', errors='replace')}"
