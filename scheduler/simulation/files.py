"""A trace from a path: SWF or a job listing, plain or gzipped, or a state directory."""

import gzip
import io
import json
import sys
import zlib
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import orjson

from skerry.jobspec.model import Request
from skerry.jobspec.parser import parse
from skerry.scheduler.host.state_dir import DATABASE
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.simulation import history, swf
from skerry.scheduler.simulation.trace import Trace, TraceError
from skerry.scheduler.store.database import lock_holder
from skerry.scheduler.store.reader import Reader, reading
from skerry.scheduler.store.search import JobQuery

STDIN = Path("-")
MAX_BYTES = 512 << 20  # unpacked; some five million SWF jobs

_GZIP = b"\x1f\x8b"


def read_trace(path: Path, processor: str | None, most: int | None) -> Trace:
    try:
        if path.is_dir():
            refuse_processor(processor)
            return read_state_dir(path, most)
        text = _unpacked(path).decode("utf-8-sig", "replace")  # comments come in any encoding
        if "\0" in text:
            raise TraceError("it is not UTF-8 text, plain or gzipped")
        if text.lstrip().startswith(("{", "[")):
            refuse_processor(processor)
            return history.read(_json(text), most)
        return swf.read(io.StringIO(text, newline=None), processor or "core", most)
    except TraceError as error:
        raise TraceError(f"{'standard input' if path == STDIN else path}: {error}") from None


def refuse_processor(processor: str | None) -> None:
    if processor:
        raise TraceError("--processor is for SWF; a job history says what each job asked for")


def _unpacked(path: Path) -> bytes:
    with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if data.startswith(_GZIP) and len(data) <= MAX_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(f"it is a damaged gzip file: {error}") from None
    if len(data) > MAX_BYTES:
        raise TraceError(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
    return data


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"it is not valid JSON: {error}") from None


def read_state_dir(directory: Path, most: int | None) -> Trace:
    """Return a stopped daemon's top jobs. What a nested job used is part of its owner's grant."""
    path = directory.absolute() / DATABASE
    if not path.is_file():
        raise TraceError(f"it has no {DATABASE}, so it is not a daemon's state directory")
    try:
        if lock_holder(path) is not None:
            raise TraceError("a daemon is using it; name no trace, to ask that daemon")
        with reading(path) as reader:
            return _read_store(reader, most)
    except (StoreError, OSError) as error:
        raise TraceError(str(error)) from None


def _read_store(reader: Reader, most: int | None) -> Trace:
    jobs, jobspec_ids, query = list[object](), dict[str, int](), JobQuery(10_000, parent=0)
    while page := reader.jobs(query):
        query = query._replace(before=page[-1].id)
        jobspec_ids |= {job.public["id"]: job.jobspec_id for job in page}
        jobs += [{**job.public, "placement": []} for job in page]  # Its jobspec says more.

    @cache
    def stored_request(jobspec_id: int) -> Request:
        return parse(orjson.loads(reader.document(jobspec_id))).request

    return history.read(jobs, most, lambda id: stored_request(jobspec_ids[id]))
