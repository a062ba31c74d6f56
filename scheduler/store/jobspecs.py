"""Stored jobspecs, with the most recent kept parsed."""

from collections import OrderedDict

import orjson

from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import parse
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

# Enough for a burst of submissions to start without being parsed twice.
_KEPT = 512


class JobspecShelf:
    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader = reader
        self._writer = writer
        self._recent: OrderedDict[int, Jobspec] = OrderedDict()

    def add(self, jobspec: Jobspec) -> int:
        jobspec_id = self._writer.add_jobspec(jobspec)
        self._keep(jobspec_id, jobspec)
        return jobspec_id

    def get(self, jobspec_id: int) -> Jobspec:
        jobspec = self._recent.get(jobspec_id)
        if jobspec is None:
            jobspec = parse(orjson.loads(self._reader.document(jobspec_id)))
            self._keep(jobspec_id, jobspec)
        return jobspec

    def _keep(self, jobspec_id: int, jobspec: Jobspec) -> None:
        self._recent[jobspec_id] = jobspec
        if len(self._recent) > _KEPT:
            self._recent.popitem(last=False)
