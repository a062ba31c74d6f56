"""What a database remembers of its instance: when it began, and how its jobs are run."""

import secrets
import sqlite3
import time
from enum import StrEnum

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.reader import JobQuery, Reader
from skerry.scheduler.store.reserve import Reserve
from skerry.scheduler.store.writer import Writer


class Mode(StrEnum):
    REAL = "real"
    REHEARSAL = "rehearsal"
    NONE = "none"


_IN_WORDS = {
    Mode.REAL: "a real run",
    Mode.REHEARSAL: "a rehearsal",
    Mode.NONE: "a run with --exec none",
}


def check_mode(database: sqlite3.Connection, mode: Mode) -> None:
    reader, writer = Reader(database), Writer(database)
    Reserve(database).make_headroom()
    earlier = reader.setting("mode")
    if earlier == mode:
        return
    # Otherwise jobs that were only pretended could really run, or real ones be reported as done.
    if earlier and reader.jobs(JobQuery(1, ["active"])):
        raise StoreError(
            f"the state directory holds unfinished jobs from {_IN_WORDS[earlier]}, and this is "
            f"{_IN_WORDS[mode]}; finish or cancel them under the earlier options, or choose "
            "another --state"
        )
    with writer.transaction():
        writer.set_setting("mode", mode.value)
        if earlier is None:
            writer.set_setting("epoch", time.time())
            writer.set_setting("job_secret", secrets.token_bytes(32))
