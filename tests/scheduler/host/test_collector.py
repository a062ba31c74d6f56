import asyncio
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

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


def test_what_lives_on_is_not_scanned_again_yet_its_cycles_do_not_leak(time):
    cycles = [Cycle() for _ in range(50_000)]
    first = weakref.ref(cycles[0])
    cycles[0].body = b"x" * (40 << 20)
    assert len(gc.get_objects()) < 2000

    del cycles
    time.advance(3600)

    assert first() is None


def test_a_thread_can_fill_tuples_during_collections(time):
    def fill_tuples():
        return sum(len(tuple(n for n in range(5000))) for _ in range(1000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor() as pool:
            filled = pool.submit(fill_tuples)
            while not filled.done():
                gc.collect()
    finally:
        sys.setswitchinterval(interval)

    assert filled.result() == 5_000_000
