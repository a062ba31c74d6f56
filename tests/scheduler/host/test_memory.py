import asyncio

import pytest

from skerry.scheduler.host import memory
from tests.virtual_time import VirtualTime


@pytest.mark.parametrize("quiet_share", [1e9, -1])
def test_memory_is_given_back_once_after_a_change_also_by_a_busy_process(monkeypatch, quiet_share):
    jobs, size, trims = list(range(50_000)), [100 << 20], []
    monkeypatch.setattr(memory, "_QUIET_SHARE", quiet_share)
    monkeypatch.setattr(memory, "resident_bytes", lambda: size[0])
    monkeypatch.setattr(memory, "_trim", lambda: trims.append(len(jobs)))
    with VirtualTime() as time:
        task = time.start(memory.give_memory_back(jobs, lambda: trims.append("shrink")))
        time.advance(130)
        size[0] *= 2
        time.advance(130)
        del jobs[100:]
        time.advance(130)
        task.cancel()
        time.run(asyncio.wait([task]))

    assert trims == ["shrink", 50_000, "shrink", 100]
