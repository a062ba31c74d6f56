import asyncio
import time

from skerry.scheduler.host.time_slice import Throttle, TimeSlice


def work_for(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def order_of_batches_and_other_work(seconds):
    async def work():
        asyncio.get_running_loop().call_soon(done.append, "other")
        time_slice = TimeSlice(seconds)
        async for batch in time_slice.batches("abcde", 2):
            done.append(batch)
        return done.copy(), time_slice.has_paused

    done = []
    return asyncio.run(work())


def test_others_run_between_batches_only_once_a_stretch_is_over():
    assert order_of_batches_and_other_work(-1) == (["ab", "other", "cd", "e"], True)
    assert order_of_batches_and_other_work(3600) == (["ab", "cd", "e"], False)


def test_the_budget_counts_every_stretch_and_nothing_that_others_do():
    async def work():
        time_slice = TimeSlice(budget=0.1)
        work_for(0.06)
        asyncio.get_running_loop().call_soon(work_for, 0.1)
        await time_slice.pause()
        assert not time_slice.is_exhausted
        work_for(0.06)
        assert time_slice.is_exhausted

    asyncio.run(work())


def test_throttled_readers_take_their_slices_one_at_a_time():
    async def read(throttle, name):
        async with throttle.slice():
            done.append(name)
            await asyncio.sleep(0)
            done.append(name)

    async def work():
        throttle = Throttle()
        await asyncio.gather(read(throttle, "a"), read(throttle, "b"))

    done = []
    asyncio.run(work())
    assert done == ["a", "a", "b", "b"]
