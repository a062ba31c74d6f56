"""The jobs that a body names, by id or by tag, and reading them a slice at a time."""

import sqlite3
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi import Request

from skerry.api.server.auth import caller_of
from skerry.api.server.dependencies import daemon_of
from skerry.api.server.fields import read_mapping
from skerry.api.server.lookup import instance_meant
from skerry.api.server.problems import ProblemError
from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError, JobspecError
from skerry.jobspec.limits import NAME_LENGTH
from skerry.jobspec.wording import quote
from skerry.scheduler.service import limits
from skerry.scheduler.service.subscriptions import following
from skerry.scheduler.store import job_status

EVERYONE = "*"
SLICE = 1000  # a few milliseconds
_KEYS = ("ids", "tag", "user")
_NO_JOB = 2**64  # Text that is no id gets a number from here up, and so is found nowhere.


class Selection(NamedTuple):
    ids: dict[int, str]  # in the order given, each as it was written
    tag: str | None = None
    user: str | None = None


class Wait(NamedTuple):
    selection: Selection
    for_all: bool
    seconds: float


class Slice(NamedTuple):
    rows: list[sqlite3.Row]
    unknown: list[str]


def read_selection(body: bytes) -> Selection:
    return _selection(read_mapping(body, _KEYS))


def read_ids(body: bytes) -> list[int]:
    return list(_selection({"ids": None} | read_mapping(body, ("ids",))).ids)


def read_wait(body: bytes) -> Wait:
    fields = read_mapping(body, (*_KEYS, "until", "timeout"))
    until, seconds = fields.get("until", "all"), fields.get("timeout", limits.MANY_WAIT_SECONDS)
    if until not in ("all", "any"):
        raise JobspecError.at("/until", 'expected "all" or "any"')
    if type(seconds) not in (int, float) or not seconds >= 0:
        raise JobspecError.at("/timeout", "expected a number of seconds, 0 or more")
    return Wait(_selection(fields), until == "all", min(seconds, limits.MANY_WAIT_SECONDS))


def _selection(fields: dict[str, Any]) -> Selection:
    if ("ids" in fields) == ("tag" in fields):
        raise JobspecError.at("", 'expected either "ids" or "tag"')
    if "tag" in fields:
        user = _name(fields["user"], "/user") if "user" in fields else None
        return Selection({}, _name(fields["tag"], "/tag"), user)
    if "user" in fields:
        raise JobspecError.at("/user", 'goes with "tag", not with "ids"')
    written = fields["ids"]
    if not isinstance(written, list) or len(written) > limits.MANY_IDS:
        raise JobspecError.at("/ids", f"expected a list of at most {limits.MANY_IDS:,} job ids")
    ids: dict[int, str] = {}
    for index, each in enumerate(written):
        text = _name(str(each) if type(each) is int else each, f"/ids/{index}")
        try:
            ids.setdefault(jobid.decode(text), text)
        except FormatError:
            ids[_NO_JOB + index] = text
    return Selection(ids)


def _name(value: object, pointer: str) -> str:
    if isinstance(value, str) and 0 < len(value) <= NAME_LENGTH:
        return value
    raise JobspecError.at(pointer, f"expected text of 1 to {NAME_LENGTH} characters")


class Chosen:
    """A selection as one caller means it."""

    def __init__(self, request: Request, selection: Selection) -> None:
        self.tag = selection.tag
        self.user = selection.user or caller_of(request).user.name
        self._ids = selection.ids
        self._instance = instance_meant(request)
        self._db = daemon_of(request).reader.db
        self._turn = following(daemon_of(request)).turn

    async def refuse_if_empty(self) -> None:
        """A tag that no job has is most likely misspelt. Ids of no job are listed as unknown."""
        if self.tag is None:
            return
        async for rows, _ in self.slices():
            if rows:
                return
        whose = "" if self.user == EVERYONE else f" of {self.user}"
        raise ProblemError(404, f"no job{whose} in this instance has the tag {quote(self.tag)}")

    def slices(self, after: int = 0, up_to: int = _NO_JOB) -> AsyncIterator[Slice]:
        """Each is as the store stands when it is handed over. The bounds apply to a tag."""
        return self._by_ids() if self.tag is None else self._by_tag(self.tag, after, up_to)

    async def _by_ids(self) -> AsyncIterator[Slice]:
        ids = list(self._ids)
        for first in range(0, len(ids), SLICE):
            async with self._turn():
                asked = ids[first : first + SLICE]
                rows = job_status.of_ids(self._db, asked)
                found = {row["id"] for row in rows}
            yield Slice(rows, [self._ids[id] for id in asked if id not in found])

    async def _by_tag(self, tag: str, after: int, up_to: int) -> AsyncIterator[Slice]:
        while True:
            async with self._turn():
                rows = job_status.of_tag(self._db, tag, after, SLICE)
                meant = [row for row in rows if row["id"] <= up_to and self._is_meant(row)]
            yield Slice(meant, [])
            if len(rows) < SLICE or (after := rows[-1]["id"]) >= up_to:
                return

    def _is_meant(self, row: sqlite3.Row) -> bool:
        return (row["parent"] or 0) == self._instance and self.user in (EVERYONE, row["user"])
