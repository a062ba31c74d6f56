"""A trace from a path: SWF or a job listing, plain or gzipped, or a state directory."""

import gzip
import io
import json
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path

from skerry.scheduler.simulation import history, state, swf
from skerry.scheduler.simulation.trace import Trace, TraceError

STDIN = Path("-")
MAX_BYTES = 512 << 20  # unpacked; some five million SWF jobs

_GZIP = b"\x1f\x8b"


def read_trace(path: Path, processor: str | None, most: int | None) -> Trace:
    try:
        if path.is_dir():
            refuse_processor(processor)
            return state.read(path, most)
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
