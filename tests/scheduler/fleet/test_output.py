"""Shipping output, and its receipts across a crash at each step."""

import asyncio
from pathlib import Path

from skerry.scheduler.fleet.hub.output import Receipts
from skerry.scheduler.fleet.spool import CHUNK, SpoolSender
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.node.launch.output import ARCHIVE, archive_path, kept_path, spool_stem
from skerry.scheduler.node.shepherd.output import Limit

ONE, OTHER = PartKey(2**63 + 7, 1, 1), PartKey(2**63 + 7, 1, 2)
LIMIT = Limit(1 << 20, is_own=False)


def reopened(state):
    receipts = Receipts(state)
    receipts.keep_only({ONE, OTHER})
    return receipts


def test_a_crash_anywhere_in_an_append_loses_and_repeats_no_byte(tmp_path):
    for written in range(len(b"same\n") + 1):
        (state := tmp_path / str(written)).mkdir()
        receipts, file = reopened(state), kept_path(state, ONE.job, "stdout")
        for part in ONE, OTHER, ONE:
            receipts.append(part, 0, b"same\n", LIMIT)
        receipts.close()
        file.write_bytes(file.read_bytes()[: 10 + written])

        receipts = reopened(state)
        assert (receipts.offsets(ONE), receipts.offsets(OTHER)) == ([5 + written, 0, 0], [5, 0, 0])
        # These bytes now lie where the last receipt pointed, and must not pass for its own.
        receipts.append(OTHER, 0, b"same\n", LIMIT)
        receipts.close()
        with (state / "output-receipts").open("ab") as torn:
            torn.write(b"\1\2\3")

        receipts = reopened(state)
        assert (receipts.offsets(ONE), receipts.offsets(OTHER)) == ([5 + written, 0, 0], [10, 0, 0])
        receipts.close()


def test_an_archive_takes_nothing_after_a_gap(tmp_path):
    receipts, archive = reopened(tmp_path), archive_path(tmp_path, ONE)
    assert receipts.append(ONE, ARCHIVE, b"first", LIMIT) is None
    archive.write_bytes(b"fi")  # as a full disk leaves it

    assert receipts.append(ONE, ARCHIVE, b"second", LIMIT).is_loss
    assert archive.read_bytes() == b"fi"
    receipts.close()


def test_an_unfinished_line_is_sent_apart_from_whole_ones_even_after_a_backlog(tmp_path):
    spool, lines = Path(f"{spool_stem(tmp_path, ONE)}.stdout"), b"a line\n" * (CHUNK // 3)
    spool.parent.mkdir()
    spool.write_bytes(lines + b"a prompt: ")

    async def shipped():
        chunks, queue = [], asyncio.Queue()
        SpoolSender(tmp_path, lambda *sent: queue.put_nowait(sent[-1])).follow(ONE)
        while sum(map(len, chunks)) < spool.stat().st_size:
            chunks.append(await queue.get())
        return chunks

    *whole, last = asyncio.run(shipped())
    assert (b"".join(whole), last) == (lines, b"a prompt: ")
    assert all(chunk.endswith(b"\n") for chunk in whole)
