"""Shipping output, and its receipts across a crash at each step."""

import asyncio
import errno
import os
from pathlib import Path

import pytest

from skerry.scheduler.fleet.hub.output import OutputCollector, Receipts
from skerry.scheduler.fleet.spool import CHUNK, SpoolSender
from skerry.scheduler.model.events import PartEnded, PartKey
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


@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_archive_is_flushed_before_its_parts_end_is_passed_on(tmp_path, monkeypatch, is_faulty):
    end, steps = PartEnded(ONE, 0, 0, spooled=(0, 0, 5)), []

    def fsync(file):
        steps.append(file.name)
        if is_faulty:
            raise OSError(errno.EIO, "it is broken")

    async def collect():
        collector = OutputCollector(tmp_path)
        collector.report = steps.append
        collector.expect(ONE, LIMIT, "node1", is_here=False)
        collector.receive(ONE, ARCHIVE, 0, b"files")
        collector.on_report(end)
        while end not in steps:
            await asyncio.sleep(0.001)
        collector.close()

    monkeypatch.setattr(os, "fsync", fsync)
    asyncio.run(collect())

    flushed, *notes, last = steps
    assert (flushed, last) == (str(archive_path(tmp_path, ONE)), end)
    loss = "some files could not be written: it is broken", True
    assert [(each.note, each.is_loss) for each in notes] == [loss] * is_faulty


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
