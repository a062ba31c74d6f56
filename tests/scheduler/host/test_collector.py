import asyncio
import gc
import weakref

import pytest

from skerry.scheduler.host import collector
from tests.virtual_time import VirtualTime


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(collector, "_YOUNG_OBJECTS", 100)
    monkeypatch.setattr(collector, "_OLD_OBJECTS", 500)
    monkeypatch.setattr(collector, "_PERIOD_SECONDS", 10)
    monkeypatch.setattr(collector, "_LEAKED_BYTES", 20 << 20)
    thresholds = gc.get_threshold()
    gc.collect()
    with VirtualTime() as time:
        task = time.start(collector.keep_collections_short(jobs=()))
        yield time
        task.cancel()
        time.run(asyncio.wait([task]))
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def test_what_lives_on_is_not_scanned_again_yet_its_cycles_do_not_leak(time):
    cycles = [Cycle() for _ in range(50_000)]
    first = weakref.ref(cycles[0])
    cycles[0].body = b"x" * (40 << 20)
    assert len(gc.get_objects()) < 2000

    del cycles
    time.advance(3600)

    assert first() is None
