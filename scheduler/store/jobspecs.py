"""Stored jobspecs, with the most recent kept parsed."""

from collections import OrderedDict
from collections.abc import Sequence

import msgspec
import orjson

from skerry.jobspec import stencil
from skerry.jobspec.model import Jobspec
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

# Of documents as stored. Parsed, they take some ten times as much.
_KEPT_BYTES = 4 << 20
_KEPT_OF_A_BATCH = 256  # Later ones are likely to wait, and would only hold memory.

# A page of the listing may repeat one summary a thousand times.
_COMMAND_LENGTH = 8192
_WARNING_LENGTH = 400
_encode = msgspec.json.Encoder().encode


class _Summary(msgspec.Struct, gc=False):
    """What a listing shows of a jobspec, so that it never reads whole documents."""

    command: Sequence[str]
    redirected: bool
    warnings: Sequence[str]


class JobspecCache:
    """Stores and reads jobspecs, each under the id of its first job."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._recent: OrderedDict[int, Jobspec] = OrderedDict()
        self._bytes = 0

    def add(self, jobspecs: Sequence[tuple[int, Jobspec]], *, are_next: bool = True) -> None:
        """Store jobspecs, each with its id. If they `are_next` to start, the first are kept."""
        self._writer.add_jobspecs((id, _summary(each), each.json) for id, each in jobspecs)
        for id, jobspec in jobspecs[:_KEPT_OF_A_BATCH] if are_next else ():
            self._keep(id, jobspec)

    def get(self, id: int) -> Jobspec:
        if (jobspec := self._recent.get(id)) is None:
            self._keep(id, jobspec := stencil.load(self._reader.document(id)))
        return jobspec

    def is_redirected(self, id: int) -> bool:
        """Return whether output goes to a named file, without parsing. False once deleted."""
        summary = self._reader.summary(id)
        return bool(summary and orjson.loads(summary)["redirected"])

    def _keep(self, id: int, jobspec: Jobspec) -> None:
        self._bytes += len(jobspec.json)
        while self._bytes > _KEPT_BYTES and self._recent:
            self._bytes -= len(self._recent.popitem(last=False)[1].json)
        self._recent[id] = jobspec


def _summary(jobspec: Jobspec) -> bytes:
    command, shell = jobspec.tasks[0].command, jobspec.shell
    if len(jobspec.json) > _COMMAND_LENGTH:
        command = _shortened(command)
    is_redirected = bool(shell.stdout.path or shell.stderr.path)
    noted = jobspec.warnings
    warnings = [str(each)[:_WARNING_LENGTH] for each in noted] if noted else ()
    return _encode(_Summary(command, is_redirected, warnings))


def _shortened(command: tuple[str, ...]) -> tuple[str, ...]:
    room = _COMMAND_LENGTH
    for index, word in enumerate(command):
        if len(word) > room:
            return (*command[:index], f"{word[: max(room, 0)]}...")
        room -= len(word) + 1
    return command
