"""The bodies of requests, each read into what it asks for, within bounds on memory and time."""

import asyncio
import codecs
import itertools
import math
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Annotated, ClassVar, Literal, Self, TypeVar

import msgspec
import orjson
import pydantic
from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic.config import JsonDict
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect, Request
from typing_extensions import TypeAliasType

from skerry.jobspec import document, signals, size, stencil
from skerry.jobspec import duration as durations
from skerry.jobspec.errors import Fault, JobspecError, pointer_to, quote, repeated_key, suggestion
from skerry.jobspec.limits import DOCUMENT_BYTES, DOCUMENT_VALUES, DURATION, NAME_LENGTH, YAML_BYTES
from skerry.jobspec.model import Jobspec
from skerry.jobspec.template import COPY_NUMBER
from skerry.scheduler.host.collector import spare_the_young
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.job import HOLD_URGENCY, MAX_URGENCY
from skerry.scheduler.model.submission import TooCostlyError
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import BusyError
from skerry.scheduler.service.selections import Selection
from skerry.scheduler.service.submissions import Bulk, WorkBudget
from skerry.scheduler.service.time_limits import NewLimit

# The OpenAPI document takes the schemas of these two from the jobspec's own.
JobspecDocument = TypeAliasType("JobspecDocument", object)  # a jobspec, or its short form
StoredJobspec = TypeAliasType("StoredJobspec", object)

EXAMPLE: JsonDict = {"command": ["python", "train.py"], "cores": 4, "gpus": 1}
_TOKEN_EXAMPLE: JsonDict = {"user": "ada", "role": "user", "label": "laptop", "lifetime": "90d"}
_USER_NAME = re.compile(r"\w[\w.@$\\-]{0,63}")  # Active Directory's names hold @, $ and \
_CHECKED_AT_ONCE = 8  # jobspecs, between two looks at the budget
_SPARED_AT_ONCE = 2400  # jobspecs, which are too few objects to set off a collection
_SPLIT_AT_ONCE = 400_000  # items of a list, which take some 15 ms
_MOST_FAULTS = 20  # in one reply

T = TypeVar("T")

_FREE_BYTES = 32 << 10  # Such a body is never turned away for the sake of others.
_LIGHT_BYTES = 16 << 10
_MEDIUM_BYTES = 256 << 10
_COURTESY_SECONDS = 0.005

# One body at a time in each, so that a job with a long environment never waits for a bulk.
_MEDIUM_LANE, _LARGE_LANE = asyncio.Lock(), asyncio.Lock()


class _Courtesy(threading.local):
    """Keeps a thread that reads from slowing down the event loop's work.

    They would take turns at every row that the loop stores, since SQLite lets go of the GIL.
    """

    loop: asyncio.AbstractEventLoop | None = None  # None on the loop's own thread

    def __init__(self) -> None:
        self._slice, self._is_free = TimeSlice(_COURTESY_SECONDS), threading.Event()
        self._is_free.set()

    def give_way(self) -> None:
        """Wait if the loop has been at one piece of work since the last time slice began."""
        if self.loop and self._slice.is_over:
            self._is_free.wait()
            self._is_free.clear()
            self.loop.call_soon_threadsafe(self._is_free.set)
            self._slice.renew()


_courtesy = _Courtesy()


class Body(pydantic.BaseModel, extra="forbid", strict=True):
    """A request's body. It comes as JSON or YAML, whatever its content type says."""

    is_required: ClassVar[bool] = True

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Return what a body holds, or raise JobspecError with a pointer to each fault."""
        fields = {} if not data or data.isspace() else cls._read_fields(data)
        if not isinstance(fields, dict):
            keys = " or ".join(map(repr, cls.model_fields))
            raise JobspecError.at("", f"expected a mapping with {keys}")
        for key in fields:  # before pydantic, which would list a million of them
            cls._check_key(key)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)[:_MOST_FAULTS]
            raise JobspecError(each for fault in faults for each in _worded(fault)) from None

    @classmethod
    def _read_fields(cls, data: bytes) -> object:
        return document.read(data, limits.BODY_VALUES)

    @classmethod
    def _check_key(cls, key: str) -> None:
        if key not in cls.model_fields:
            message = f"unknown key {quote(key)}; {suggestion(key, cls.model_fields)}"
            raise JobspecError.at(pointer_to("", key), message)


class _Key(str):
    """A key of a body. For a type that it does not know, msgspec calls its hook."""


def _worded(fault: ErrorDetails) -> Sequence[Fault]:
    """Return pydantic's fault in the words and with the pointers that a jobspec's have."""
    pointer, cause = pointer_to("", *fault["loc"]), fault.get("ctx", {}).get("error")
    if isinstance(cause, JobspecError):
        return [Fault(pointer + each.pointer, each.message) for each in cause.faults]
    if fault["type"] == "missing":
        return [Fault(pointer, "is missing")]
    if most := fault.get("ctx", {}).get("max_length"):
        unit = "characters" if fault["type"] == "string_too_long" else "items"
        return [Fault(pointer, f"expected at most {most:,} {unit}")]
    _, _, wanted = fault["msg"].partition(" should ")
    wanted = wanted.removeprefix("be ").removeprefix("have ").partition(" after validation")[0]
    return [Fault(pointer, str(cause or (f"expected {wanted}" if wanted else fault["msg"])))]


def _whole_number(least: int, most: int) -> BeforeValidator:
    """Annotate a field that takes the whole numbers in a range."""

    def check(n: object) -> int:
        # Some languages write every number as 8.0.
        if (type(n) is int or type(n) is float) and least <= n <= most and n % 1 == 0:
            return int(n)
        raise ValueError(f"expected a whole number from {least} to {most:,}")

    return BeforeValidator(check, json_schema_input_type=Annotated[int, Field(ge=least, le=most)])


def _expecting(words: str) -> pydantic.WrapValidator:
    """Annotate a field with what it takes, in place of pydantic's faults for each rule of it."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError as error:
            if any(type(step) is int for step in error.errors(include_input=False)[0]["loc"]):
                raise  # An item of a list is at fault, and has its own pointer.
            raise ValueError(f"expected {words}") from None

    return pydantic.WrapValidator(check)


_Name = Annotated[str, Field(min_length=1, max_length=NAME_LENGTH)]
_A_NAME = _expecting(f"text of 1 to {NAME_LENGTH} characters")
_Ids = Annotated[
    list[Annotated[_Name | int, _A_NAME]],
    Field(max_length=limits.MANY_IDS, fail_fast=True),
    _expecting(f"a list of at most {limits.MANY_IDS:,} job ids"),
]
_Together = Annotated[bool | Literal["same-node"], _expecting('true, false or "same-node"')]
_Seconds = Annotated[float, Field(ge=0), _expecting("a number of seconds, 0 or more")]
_JobCount = Annotated[int, _whole_number(1, limits.BULK_JOBS)]
_CopyNumbers = Annotated[list[Annotated[int, _whole_number(0, 2**31 - 1)]], Field(fail_fast=True)]


def _time_limit(limit: object) -> NewLimit:
    if is_added := isinstance(limit, str) and limit.startswith("+"):
        limit = durations.parse_addition(str(limit), "s")
    elif isinstance(limit, str):
        limit = 0 if (seconds := durations.parse_limit(limit, "s")) == math.inf else seconds
    if isinstance(limit, bool) or not (isinstance(limit, int | float) and 0 <= limit <= DURATION):
        raise ValueError(f"expected seconds up to {DURATION}, or a time such as 30m")
    return NewLimit(float(limit), is_added)


def _signal(written: object) -> int:
    if type(written) not in (str, int):
        raise ValueError("expected a signal's name or number, such as USR1")
    return signals.parse(str(written))


_TimeLimit = Annotated[NewLimit, BeforeValidator(_time_limit, json_schema_input_type=float | str)]
_Signal = Annotated[int, BeforeValidator(_signal, json_schema_input_type=str | int)]


class BulkRequest(Body, json_schema_extra={"examples": [{"jobspec": EXAMPLE, "copies": 8}]}):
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

    @classmethod
    def _read_fields(cls, data: bytes) -> object:
        """Leave each listed jobspec as text, so that they are never all held as objects."""
        keys: set[str] = set()

        def check(_type: type, key: str) -> _Key:
            cls._check_key(key)
            if key in keys:
                raise repeated_key("", key)
            keys.add(key)
            return _Key(key)

        if len(data) > YAML_BYTES:
            document.check_unread(data, DOCUMENT_VALUES)
        try:
            text = data.removeprefix(codecs.BOM_UTF8)
            if not text.isascii():
                text.decode()  # msgspec does not check what it leaves as text.
            members = msgspec.json.decode(text, type=dict[_Key, msgspec.Raw], dec_hook=check)
            _courtesy.give_way()
            if text.count(b",") > _SPLIT_AT_ONCE:
                _check_length(members[_Key("jobspecs")])
            listed = msgspec.json.decode(members.pop(_Key("jobspecs")), type=list[msgspec.Raw])
        except (msgspec.ValidationError, KeyError) as error:
            if isinstance(error.__cause__, JobspecError):
                raise error.__cause__ from None
            return super()._read_fields(data)  # It has no list.
        except (UnicodeDecodeError, msgspec.DecodeError, RecursionError):
            return document.read(data)  # It is YAML, or has a fault to be worded.
        others = msgspec.json.encode({str(key): each for key, each in members.items()})
        return document.read(others, limits.BODY_VALUES) | {"jobspecs": listed}

    def bulk(self) -> Bulk:
        """Return the jobs that this asks for."""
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
            jobspecs = _read_listed(self.jobspecs)
            return Bulk(jobspecs, self.cc, together, self.max_running or 0, "/jobspecs/{}")
        _check_numbering(jobspec := _jobspec_at("/jobspec", self.jobspec))
        numbers = self.cc or range(count)
        return Bulk([jobspec] * count, numbers, together, self.max_running or 0, "/jobspec")


class FitRequest(BulkRequest, json_schema_extra={"examples": [{"jobspecs": [EXAMPLE] * 2}]}):
    """A bulk submission that is only to be tried, and so may hold fewer jobs."""

    jobspecs: list[JobspecDocument] | None = Field(None, min_length=1, max_length=limits.FIT_JOBS)
    copies: Annotated[int, _whole_number(1, limits.FIT_JOBS)] | None = None


class JobUpdate(Body, json_schema_extra={"examples": [{"urgency": 8, "duration": "2h"}]}):
    """A new urgency, a new time limit, or both."""

    urgency: Annotated[int, _whole_number(HOLD_URGENCY, MAX_URGENCY)] | None = None
    duration: _TimeLimit | None = None
    """Seconds, or a time such as 30m. 0 is no limit. A time such as +2h is added to the limit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.urgency is None and self.duration is None:
            raise ValueError("expected a new 'urgency' or 'duration'")
        return self

    def limit(self, key: str | None) -> NewLimit | None:
        """Return the new limit. Only an addition needs the request's idempotency key."""
        new = self.duration
        return new._replace(key=key) if new and new.is_added else new


class JobCancel(Body, json_schema_extra={"examples": [{"message": "wrong input"}]}):
    """Why a job is canceled."""

    is_required: ClassVar[bool] = False

    message: str | None = Field(None, max_length=limits.CANCEL_MESSAGE)
    """It goes into the job's reason, which every user can read."""


class JobSignal(Body, json_schema_extra={"examples": [{"signal": "USR1"}]}):
    """The signal to send."""

    is_required: ClassVar[bool] = False

    signal: _Signal = Field("TERM", validate_default=True)
    """A name, with or without SIG, or a number."""


class SelectionRequest(Body, json_schema_extra={"examples": [{"tag": "sweep"}]}):
    """Either the jobs with these `ids`, or those with a `tag`."""

    ids: _Ids | None = None
    """In any instance. The reply keeps their order, without repeats."""
    tag: Annotated[_Name, _A_NAME] | None = None
    """However many jobs of the instance have it, oldest first. If none does, the reply is 404."""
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

    until: Annotated[Literal["all", "any"], _expecting('"all" or "any"')] = "all"
    """A job that has ended satisfies `any` at once, and with no ids a wait is done. A wait for
    `all` of a tag takes in the jobs that are given the tag meanwhile."""
    timeout: _Seconds = limits.WAIT_SECONDS
    """Seconds. The default is also the most."""


class UpdateRequest(
    SelectionRequest, JobUpdate, json_schema_extra={"examples": [{"tag": "sweep", "urgency": 8}]}
):
    """The jobs to change, and a new urgency, a new time limit, or both."""


class CancelRequest(
    SelectionRequest, JobCancel, json_schema_extra={"examples": [{"tag": "x", "message": "a typo"}]}
):
    """The jobs to cancel, and why."""

    is_required = True


class SignalRequest(
    SelectionRequest, JobSignal, json_schema_extra={"examples": [{"tag": "x", "signal": "USR1"}]}
):
    """The jobs to signal, and the signal."""

    is_required = True


class ReapRequest(Body, json_schema_extra={"examples": [{"ids": ["f2B7xYz"]}]}):
    """The jobs that the caller has waited for."""

    ids: _Ids


class DrainRequest(Body, json_schema_extra={"examples": [{"reason": "a bad fan"}]}):
    """Why a node is drained."""

    is_required = False

    reason: str | None = Field(None, max_length=limits.DRAIN_REASON)


def _lifetime(written: object) -> float:
    # A bare number is minutes in `skerry submit -t` and seconds in a jobspec.
    has_unit = isinstance(written, str) and written[-1:].isalpha()
    if has_unit and 0 < (seconds := durations.parse(str(written))) <= DURATION:
        return seconds
    raise ValueError("expected a time above zero with a unit, such as 90d or 12h")


_Lifetime = Annotated[float, BeforeValidator(_lifetime, json_schema_input_type=str)]


class TokenRequest(Body, json_schema_extra={"examples": [_TOKEN_EXAMPLE]}):
    """The token to issue."""

    user: str
    role: Role = Field(Role.USER, strict=False)
    label: str | None = Field(None, max_length=limits.TOKEN_LABEL)
    lifetime: _Lifetime | None = None
    """A time with a unit. By default, the token lasts until it is revoked."""

    @field_validator("user")
    @classmethod
    def _check_user(cls, name: str) -> str:
        if not _USER_NAME.fullmatch(name):
            raise ValueError("expected a user's name: up to 64 letters, digits and ._-@$")
        return name


def read_jobspec(body: bytes) -> Jobspec:
    return _supported(stencil.load(body))


def read_bulk(body: bytes) -> Bulk:
    return BulkRequest.read(body).bulk()


def read_fit(body: bytes) -> Bulk:
    return FitRequest.read(body).bulk()


def read_reaped(body: bytes) -> Selection:
    return Selection.of_ids(ReapRequest.read(body).ids)


def _check_length(listed: msgspec.Raw) -> None:
    """Refuse a list that is too long, without reading it to its end."""
    seen = itertools.count()

    class Item(msgspec.Struct, gc=False):
        def __post_init__(self) -> None:
            if next(seen) == limits.BULK_JOBS:
                raise JobspecError.at("/jobspecs", f"expected at most {limits.BULK_JOBS:,} items")

    try:
        msgspec.json.decode(listed, type=list[Item])
    except msgspec.ValidationError as error:
        if error.__cause__ or memoryview(listed)[0] != ord("["):
            raise
        raise JobspecError.at(f"/jobspecs/{next(seen)}", "expected a mapping") from None


def _read_listed(listed: list[object]) -> list[Jobspec]:
    jobspecs, budget = list[Jobspec](), WorkBudget(limits.DECODE_SECONDS)
    for index, written in enumerate(listed):
        if index % _CHECKED_AT_ONCE == 0 and index:
            budget.check(index)
            _courtesy.give_way()
            if index % _SPARED_AT_ONCE == 0:
                spare_the_young()
        jobspecs.append(_jobspec_at("/jobspecs/{}", written, index))
    return jobspecs


def _jobspec_at(pointer: str, written: object, index: int = 0) -> Jobspec:
    """Read a jobspec of a body. In the pointer to it, {} stands for its index."""
    try:
        text = bytes(written) if type(written) is msgspec.Raw else orjson.dumps(written)
        return _supported(stencil.load(text))
    except JobspecError as error:
        pointer = pointer.format(index)
        raise JobspecError(Fault(pointer + at, message) for at, message in error.faults) from None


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
            message = "{cc} is filled in only on the command line; read SKERRY_JOB_CC"
            raise JobspecError.at("/jobspec", message)


async def read_body(request: Request) -> bytes:
    """Return the request's body, or refuse it if it is too large, alone or beside the others."""
    if int(request.headers.get("content-length", 0)) > DOCUMENT_BYTES:
        raise _too_large()
    chunks, length, hold, has_more = [], 0, None, True
    while has_more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        has_more = message.get("more_body", False)
        chunks.append(message["body"])
        length += len(chunks[-1])
        if length > DOCUMENT_BYTES:
            raise _too_large()
        if length > _FREE_BYTES:
            hold = hold or _Hold()
            hold.grow_to(length)
    return b"".join(chunks)


async def decode(body: bytes, decoder: Callable[[bytes], T]) -> T:
    """Return what the decoder makes of the body. A heavy one is decoded in a thread."""
    return decoder(body) if _is_light(body) else await _in_thread(decoder, body)


def _too_large() -> TooCostlyError:
    return TooCostlyError(f"a body may hold {size.describe(DOCUMENT_BYTES)} at most")


class _Hold:
    """Memory that a body takes, until the end of the request that is being served."""

    _held_by_all = 0

    def __init__(self) -> None:
        self._size = 0
        task = asyncio.current_task()
        assert task is not None, "a body is being read outside any request"
        task.add_done_callback(lambda _: self._resize(0))

    def grow_to(self, size: int) -> None:
        if _Hold._held_by_all + size - self._size > limits.HELD_BODY_BYTES:
            self._resize(0)
            raise BusyError("the daemon is busy with other large requests; send this again")
        self._resize(size)

    def _resize(self, size: int) -> None:
        _Hold._held_by_all += size - self._size
        self._size = size


def _is_light(body: bytes) -> bool:
    """Return whether the body can be decoded on the event loop without holding others up."""
    if len(body) > _LIGHT_BYTES:
        return False
    if b"*" in body and b"&" in body:  # YAML's aliases can make much of little.
        try:
            orjson.loads(body)
        except orjson.JSONDecodeError:
            return False
    return True


async def _in_thread(decoder: Callable[[bytes], T], body: bytes) -> T:
    outcome: Future[T] = Future()
    loop = asyncio.get_running_loop()

    def work(outcome: Future[T]) -> None:
        _courtesy.loop = loop
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(decoder(body))
            except Exception as error:
                # Its frames hold what has been read, until the garbage collector comes by.
                traceback.clear_frames(error.__traceback__)
                error.__context__ = None
                outcome.set_exception(error)
                del outcome

    async with _MEDIUM_LANE if len(body) <= _MEDIUM_BYTES else _LARGE_LANE:
        # An executor's thread would keep a daemon that is told to stop until it had finished.
        threading.Thread(target=work, args=[outcome], daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            # An error holds both frames. In a cycle that had been frozen, the body would stay.
            del outcome
