"""Stored jobspecs, with the most recent kept parsed."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import orjson

from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import parse
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

# Of documents as stored. Parsed, they take some ten times as much.
_KEPT_BYTES = 4 << 20

# A page of the listing may repeat one summary a thousand times.
_COMMAND_LENGTH = 8192
_WARNING_LENGTH = 400


class JobspecCache:
    """Stores and reads jobspecs, each under the id of its first job."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._recent: OrderedDict[int, tuple[Jobspec, int]] = OrderedDict()
        self._bytes = 0

    def add(self, jobspecs: Mapping[int, Jobspec]) -> None:
        rows = [(id, _summary(each), orjson.dumps(each.document)) for id, each in jobspecs.items()]
        self._writer.add_jobspecs(rows)
        room = _KEPT_BYTES
        for id, _, document in rows:  # Of a large batch keep the first, since they start first.
            self._keep(id, jobspecs[id], len(document))
            room -= len(document)
            if room < len(document):
                break

    def get(self, id: int) -> Jobspec:
        if kept := self._recent.get(id):
            return kept[0]
        document = self._reader.document(id)
        jobspec = parse(orjson.loads(document))
        self._keep(id, jobspec, len(document))
        return jobspec

    def is_redirected(self, id: int) -> bool:
        """Return whether output goes to a named file, without parsing. False once deleted."""
        summary = self._reader.summary(id)
        return bool(summary and orjson.loads(summary)["redirected"])

    def _keep(self, id: int, jobspec: Jobspec, size: int) -> None:
        self._bytes += size
        while self._bytes > _KEPT_BYTES and self._recent:
            self._bytes -= self._recent.popitem(last=False)[1][1]
        self._recent[id] = jobspec, size


def _summary(jobspec: Jobspec) -> bytes:
    """Return what a listing shows of a jobspec, so that it never reads whole documents."""
    command = _shortened(jobspec.tasks[0].command)
    is_redirected = bool(jobspec.shell.stdout.path or jobspec.shell.stderr.path)
    warnings = [str(warning)[:_WARNING_LENGTH] for warning in jobspec.warnings]
    return orjson.dumps({"command": command, "redirected": is_redirected, "warnings": warnings})


def _shortened(command: Sequence[str]) -> Sequence[str]:
    room = _COMMAND_LENGTH
    for index, word in enumerate(command):
        if len(word) > room:
            return [*command[:index], f"{word[: max(room, 0)]}..."]
        room -= len(word) + 1
    return command
