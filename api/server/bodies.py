"""The bodies of requests about jobs, and how each is read into what it asks for."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skerry.api.server.routing import Body, JobspecDocument, expecting, parse_body, whole_number
from skerry.jobspec import duration as durations
from skerry.jobspec.errors import Fault, JobspecError
from skerry.jobspec.limits import DURATION, NAME_LENGTH
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import load, take
from skerry.jobspec.template import COPY_NUMBER
from skerry.scheduler.model.job import HOLD_URGENCY, MAX_URGENCY
from skerry.scheduler.service import limits
from skerry.scheduler.service.selections import Selection
from skerry.scheduler.service.submissions import Bulk, WorkBudget

_EXAMPLE = {"command": ["python", "train.py"], "cores": 4, "gpus": 1}

_Name = Annotated[str, Field(min_length=1, max_length=NAME_LENGTH)]
_A_NAME = expecting(f"text of 1 to {NAME_LENGTH} characters")
_Ids = Annotated[
    list[Annotated[_Name | int, _A_NAME]],
    Field(max_length=limits.MANY_IDS, fail_fast=True),
    expecting(f"a list of at most {limits.MANY_IDS:,} job ids"),
]
_Together = Annotated[bool | Literal["same-node"], expecting('true, false or "same-node"')]
_Seconds = Annotated[float, Field(ge=0), expecting("a number of seconds, 0 or more")]
_JobCount = Annotated[int, whole_number(1, limits.BULK_JOBS)]
_CopyNumbers = Annotated[list[Annotated[int, whole_number(0, 2**31 - 1)]], Field(fail_fast=True)]


def _time_limit(limit: object) -> object:
    if isinstance(limit, str):
        limit = 0 if (seconds := durations.parse_limit(limit, "s")) == math.inf else seconds
    if isinstance(limit, bool) or not (isinstance(limit, int | float) and 0 <= limit <= DURATION):
        raise ValueError(f"expected seconds up to {DURATION}, or a time such as 30m")
    return float(limit)


_TimeLimit = Annotated[float, BeforeValidator(_time_limit, json_schema_input_type=float | str)]


class BulkRequest(Body, json_schema_extra={"examples": [{"jobspec": _EXAMPLE, "copies": 8}]}):
    """Either a list of `jobspecs`, or one `jobspec` with a number of `copies`."""

    jobspecs: list[JobspecDocument] | None = Field(None, min_length=1, max_length=limits.BULK_JOBS)
    jobspec: JobspecDocument | None = None
    copies: _JobCount | None = None
    cc: _CopyNumbers | None = None
    """Each job's copy number."""
    together: _Together | None = None
    """Whether they all start at once."""
    max_running: _JobCount | None = None
    """The most that run at once."""

    def bulk(self) -> Bulk:
        """Return the jobs that this asks for. Parsing them all may take seconds."""
        if (self.jobspecs is None) == (self.jobspec is None):
            raise JobspecError.at("", 'expected either "jobspecs", or "jobspec" with "copies"')
        if self.jobspecs and self.copies:
            raise JobspecError.at("/copies", 'goes with "jobspec", not with "jobspecs"')
        count = len(self.jobspecs) if self.jobspecs else self.copies or 1
        if self.cc is not None and len(self.cc) != count:
            message = f"expected a list with one number for each of the {count:,} jobs"
            raise JobspecError.at("/cc", message)
        if self.together and self.max_running:
            raise JobspecError.at("/max_running", "the jobs of a group all run at once")
        if self.together and count > limits.GROUP_JOBS:
            raise JobspecError.at("/together", f"a group may have {limits.GROUP_JOBS} jobs at most")
        together = "anywhere" if self.together is True else self.together or None
        if self.jobspecs:
            jobspecs = _each_of(self.jobspecs)
            return Bulk(jobspecs, self.cc, together, self.max_running or 0, "/jobspecs/{}")
        _check_numbering(jobspec := _jobspec_at("/jobspec", self.jobspec))
        numbers = self.cc or range(count)
        return Bulk([jobspec] * count, numbers, together, self.max_running or 0, "/jobspec")


class FitRequest(BulkRequest, json_schema_extra={"examples": [{"jobspecs": [_EXAMPLE] * 2}]}):
    """A bulk submission that is only to be tried, and so may hold fewer jobs."""

    jobspecs: list[JobspecDocument] | None = Field(None, min_length=1, max_length=limits.FIT_JOBS)
    copies: Annotated[int, whole_number(1, limits.FIT_JOBS)] | None = None


class JobUpdate(Body, json_schema_extra={"examples": [{"urgency": 8, "duration": "2h"}]}):
    """A new urgency, a new time limit, or both."""

    urgency: Annotated[int, whole_number(HOLD_URGENCY, MAX_URGENCY)] | None = None
    duration: _TimeLimit | None = None
    """Seconds, or a time such as 30m. 0 is no limit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.urgency is None and self.duration is None:
            raise ValueError("expected a new 'urgency' or 'duration'")
        return self


class SelectionRequest(Body, json_schema_extra={"examples": [{"tag": "sweep"}]}):
    """Either the jobs with these `ids`, or those with a `tag`."""

    ids: _Ids | None = None
    tag: Annotated[_Name, _A_NAME] | None = None
    user: Annotated[_Name, _A_NAME] | None = None
    """Whose jobs with the tag: by default the caller's; * is everyone's."""

    _selection: Selection

    @model_validator(mode="after")
    def _select(self) -> Self:
        """Decode the ids while the body is read, which for a long one is off the event loop."""
        if (self.ids is None) == (self.tag is None):
            raise ValueError('expected either "ids" or "tag"')
        if self.ids is not None and self.user is not None:
            raise JobspecError.at("/user", 'goes with "tag", not with "ids"')
        by_tag = Selection({}, self.tag, self.user)
        self._selection = by_tag if self.ids is None else Selection.of_ids(self.ids)
        return self

    @property
    def selection(self) -> Selection:
        return self._selection


class WaitRequest(SelectionRequest, json_schema_extra={"examples": [{"tag": "x", "timeout": 0}]}):
    """The jobs to wait for, and how long."""

    until: Annotated[Literal["all", "any"], expecting('"all" or "any"')] = "all"
    timeout: _Seconds = limits.WAIT_SECONDS


class ReapRequest(Body, json_schema_extra={"examples": [{"ids": ["f2B7xYz"]}]}):
    """The jobs that the caller has waited for."""

    ids: _Ids


def read_jobspec(body: bytes) -> Jobspec:
    return _supported(load(body))


def read_bulk(body: bytes) -> Bulk:
    return parse_body(BulkRequest, body).bulk()


def read_fit(body: bytes) -> Bulk:
    return parse_body(FitRequest, body).bulk()


def read_reaped(body: bytes) -> Selection:
    return Selection.of_ids(parse_body(ReapRequest, body).ids)


def _each_of(documents: list[object]) -> list[Jobspec]:
    budget, jobspecs = WorkBudget(limits.DECODE_SECONDS), []
    for index, document in enumerate(documents):
        budget.check(index)
        jobspecs.append(_jobspec_at(f"/jobspecs/{index}", document))
    return jobspecs


def _jobspec_at(pointer: str, document: object) -> Jobspec:
    try:
        return _supported(take(document))
    except JobspecError as error:
        faults = (Fault(pointer + fault.pointer, fault.message) for fault in error.faults)
        raise JobspecError(faults) from None


def _supported(jobspec: Jobspec) -> Jobspec:
    if jobspec.unsupported:
        raise JobspecError(jobspec.unsupported)
    return jobspec


def _check_numbering(jobspec: Jobspec) -> None:
    """Refuse a `{cc}`, with which all copies would do the same work, or write the same file."""
    shell = jobspec.shell
    words = [word for task in jobspec.tasks for word in task.command]
    if any("_JOB_CC" in word for word in words):  # Then it is the program's own, as in f"{cc}".
        words = []
    for text in *words, shell.stdin, shell.stdout.path, shell.stderr.path:
        if text and COPY_NUMBER.search(text):
            raise JobspecError.at(
                "/jobspec", "{cc} is filled in only on the command line; read SKERRY_JOB_CC"
            )
