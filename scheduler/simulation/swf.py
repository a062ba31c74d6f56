"""The Standard Workload Format: `;` starts a comment, a line is a job, and -1 is unknown."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from math import nan
from operator import itemgetter

from skerry.jobspec.count import Count
from skerry.jobspec.errors import quote
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.simulation.trace import LATEST, Skipped, Trace, TracedJob, TraceError

_FIELDS = 18  # some logs add their own after these
_NUMBERS = {
    2: "submit time",
    4: "run time",
    5: "allocated processors",
    8: "requested processors",
    9: "requested time",
    11: "status",
}
_USER = 12
_PARTIAL = (2, 3, 4)  # one stretch of a checkpointed job, which has a line for the whole too
_CANCELED = 5
_SIZE = re.compile(r"[;\s]*(MaxNodes|MaxProcs)\s*:\s*([0-9][0-9,]{0,14})", re.IGNORECASE)


def read(lines: Iterable[str], processor: str, most: int | None) -> Trace:
    """Read a trace. Each of a job's processors becomes a `processor`: a core, a gpu or a node."""
    sizes: dict[str, int] = {}
    entries = []
    for number, line in enumerate(lines, start=1):
        text, _, comment = line.partition(";")
        if fields := text.split():
            try:
                entries.append(_entry(fields, processor))
            except TraceError as error:
                raise TraceError(f"line {number}: {error}") from None
        elif size := _SIZE.match(comment):
            sizes[size[1].lower()] = int(size[2].replace(",", ""))
    entries.sort(key=itemgetter(0))
    trace = Trace.of(map(itemgetter(1), entries), most)
    return replace(trace, processors=sizes.get("maxprocs") or sizes.get("maxnodes", 0))


def _entry(fields: list[str], processor: str) -> tuple[float, TracedJob | Skipped]:
    if len(fields) < _FIELDS:
        raise TraceError(
            f"an SWF job has {_FIELDS} fields with spaces between, but {quote(' '.join(fields))} "
            f"has {len(fields)}; a comment starts with ';'"
        )
    submit, run_time, allocated, requested, limit, status = (
        _number(fields[position - 1], position) for position in _NUMBERS
    )
    id, user = fields[0], fields[_USER - 1]
    processors = allocated if allocated > 0 else requested
    if status in _PARTIAL:
        return submit, Skipped(id, "is one stretch of a checkpointed job")
    if status == _CANCELED and run_time <= 0:
        return submit, Skipped(id, "was canceled before it started")
    if submit < 0 or run_time < 0 or processors <= 0:
        what = "submit time" if submit < 0 else "run time" if run_time < 0 else "processor count"
        return submit, Skipped(id, f"has no {what}")
    if not processors.is_integer():
        raise TraceError(f"expected a whole number of processors, not {processors:g}")
    user, request = "" if user == "-1" else user, _request(int(processors), processor)
    return submit, TracedJob(id, "", user, submit, run_time, limit if limit > 0 else None, request)


def _number(text: str, position: int) -> float:
    try:
        value = float(text)
    except ValueError:
        value = nan
    if not abs(value) <= LATEST:
        raise TraceError(
            f"field {position}, the {_NUMBERS[position]}, is {quote(text)}; expected a plain "
            f"number up to {LATEST:g}, such as 3600 or 1.5, or -1 if it is unknown"
        )
    return value


@lru_cache(maxsize=4096)
def _request(processors: int, processor: str) -> Request:
    one, each = Count(1, 1), Count(processors, processors)
    core = Resource("core", one)
    if processor == "node":
        slot = Resource("slot", one, (core,), "task")
        return Request((Resource("node", each, (slot,), exclusive=True),))
    contents = (core, Resource("gpu", one)) if processor == "gpu" else (core,)
    return Request((Resource("slot", each, contents, "task"),))
