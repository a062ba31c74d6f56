"""Backfill, as a queue uses it."""

import random
from math import inf

import pytest

from skerry.scheduler.match import reserver
from skerry.scheduler.match.calendar import Calendar
from tests.scheduler.match.build import Scene, copies, machine, request


class Queue:
    """EASY backfill: only the first job that cannot start gets a reservation."""

    def __init__(self, nodes):
        self.scene = Scene(nodes)
        self.calendar = Calendar(self.scene.matcher, self.scene.state)
        self.waiting, self.running, self.started = {}, {}, {}
        self.reservation = None

    def submit(self, job, text, duration=inf, now=0):
        self.waiting[job] = request(text), duration
        self.schedule(now)

    def finish(self, job, now=0):
        self.scene.state.release(self.running.pop(job))
        self.calendar.remove(job)
        self.schedule(now)

    def schedule(self, now):
        self.calendar.clear()
        self.reservation = None
        for job, (asked, duration) in list(self.waiting.items()):
            if allocation := self.calendar.match(asked, now, duration):
                self.scene.state.take(allocation)
                self.calendar.add(job, allocation, now + duration)
                self.running[job], self.started[job] = allocation, now
                del self.waiting[job]
            elif not self.reservation:
                self.reservation = self.calendar.reserve(job, asked, now, duration)


@pytest.fixture(params=[1, 100], ids=["wide", "narrow"])
def any_width(request, monkeypatch):
    """Wide jobs are planned for in another way."""
    monkeypatch.setattr(reserver, "_WIDE_NODES", request.param)


@pytest.mark.usefixtures("any_width")
def test_a_short_job_fills_the_gap_before_a_wide_one_and_a_long_job_does_not():
    queue = Queue(copies(machine(), 4))
    queue.submit("a", "slot[2]>node", 100)
    queue.submit("wide", "slot[4]>node", 50, now=1)
    queue.submit("short", "slot[2]>node", 60, now=2)
    queue.submit("long", "slot[2]>node", 200, now=3)
    queue.finish("short", now=62)
    assert queue.reservation.start == 100
    queue.finish("a", now=100)
    assert queue.started == {"a": 0, "short": 2, "wide": 100}


@pytest.mark.parametrize("duration", [100, inf])
@pytest.mark.usefixtures("any_width")
def test_a_waiting_gpu_job_idles_no_core(duration):
    queue = Queue(machine(4, 1))
    queue.submit("early", "slot>core[2]", duration)
    queue.submit("holder", "slot>(core[2],gpu)", duration)
    queue.finish("early")
    queue.submit("waiter", "slot>(core[2],gpu)")
    queue.submit("cpu", "slot>core[2]")
    assert list(queue.waiting) == ["waiter"]
    assert queue.reservation.start == duration


@pytest.mark.parametrize("duration", [100, inf])
@pytest.mark.usefixtures("any_width")
def test_no_long_share_joins_a_shared_gpu_that_is_reserved_whole(duration):
    queue, share = Queue(machine(8, 1)), "slot>(core,gpu-memory[10])"
    queue.submit("holder", share, duration)
    queue.submit("whole", "slot>(core,gpu)", 10)
    queue.submit("long", share, 5 * duration)
    queue.submit("short", share, 50)
    assert set(queue.running) == {"holder", "short"}


@pytest.mark.usefixtures("any_width")
def test_a_reservation_leaves_idle_nodes_open_if_busy_ones_will_do():
    queue = Queue(copies(machine(), 4))
    queue.submit("early", "slot>node", 5)
    queue.submit("holder", "slot[3]>node", 100)
    queue.finish("early")
    queue.submit("waiter", "slot[3]>node", 100)
    queue.submit("long", "slot>node", 1000)
    assert "long" in queue.running


@pytest.mark.parametrize("wide", ["slot[3]>node", "node[2]>slot>core[3]", "slot>(core,gpu[2])"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("any_width")
def test_a_wide_job_starts_though_nobody_sets_a_duration(wide, seed):
    queue, rng = Queue(copies(machine(4, 2), 4)), random.Random(seed)
    small = "slot>(core,gpu)" if "gpu" in wide else "slot>core"
    for job in range(20):
        queue.submit(job, small)
    queue.submit(1000, wide)
    for job in range(20, 200):
        queue.submit(job, small)
        queue.finish(rng.choice(list(queue.running)))
        if 1000 in queue.running:
            break
    assert 1000 in queue.running


@pytest.mark.usefixtures("any_width")
def test_a_job_that_never_ends_does_not_hold_up_a_job_that_could_go_elsewhere():
    queue = Queue(copies(machine(2), 2))
    queue.submit("service", "slot>node")
    queue.submit(0, "slot>core")
    queue.submit(1, "slot>core")
    queue.submit("wide", "slot>node")
    queue.submit(2, "slot>core")
    queue.finish(0)
    queue.finish(1)
    assert set(queue.running) == {"service", "wide"}


@pytest.mark.usefixtures("any_width")
def test_a_job_with_a_limit_may_use_what_is_claimed_for_an_unknown_time():
    queue = Queue(machine(4))
    queue.submit("holder", "slot>core")
    queue.submit("wide", "slot>core[4]")
    queue.submit("endless", "slot>core")
    queue.submit("limited", "slot>core", 60)
    assert (list(queue.waiting), queue.reservation.start) == (["wide", "endless"], inf)


@pytest.mark.usefixtures("any_width")
def test_a_job_that_overruns_still_holds_its_cores():
    queue = Queue(machine(2))
    queue.submit("late", "slot>core", 10)
    queue.submit("next", "slot>core[2]", 10, now=50)
    queue.submit("filler", "slot>core", 10, now=50)
    assert list(queue.running) == ["late"]
    assert queue.reservation.start == pytest.approx(50)


def test_a_job_that_needs_a_drained_node_blocks_nobody():
    queue = Queue(copies(machine(), 2))
    queue.scene.state.set_available(1, False)
    queue.submit("wide", "slot[2]>node")
    queue.submit("small", "slot>node")
    assert (list(queue.running), queue.reservation) == (["small"], None)


def test_reservations_follow_a_changed_end_and_go_when_a_node_is_drained():
    queue = Queue(copies(machine(), 2))
    queue.submit("holder", "slot[2]>node", 10)
    queue.calendar.set_end("holder", 25)
    queue.submit("waiter", "slot>node", 10)
    assert queue.reservation.start == 25 and queue.calendar.free_until(30)
    queue.scene.state.set_available(0, False)
    assert queue.calendar.free_until(30) is None


def test_hundreds_of_jobs_that_end_together_make_room_for_hundreds():
    queue = Queue(copies(machine(2), 100))
    for job in range(200):
        queue.submit(job, "slot>core", 10)
    asked = request("slot>core")
    reserved = [queue.calendar.reserve(job, asked, 0, 10) for job in range(200, 601)]
    assert [each.start for each in reserved] == [10] * 200 + [20] * 200 + [30]
    assert len({(each.start, queue.calendar.allocation_of(each)) for each in reserved}) == 401


def test_a_request_of_several_parts_gets_a_start_behind_many_different_ends():
    queue = Queue(copies(machine(1), 100))
    for job in range(100):
        queue.submit(job, "slot>core", 1 + job)
    queue.submit("both", "node[50]>slot:a>core,node[50]>slot:b>core", 10)
    assert queue.reservation.start == 100
