"""The daemon while the core is behind: who waits for what, and what may not happen meanwhile."""

import asyncio

import pytest

from skerry.scheduler.core import agenda, arrivals
from skerry.scheduler.daemon import retention
from skerry.scheduler.fleet.hub import router
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import JobCanceled, PartEnded
from skerry.scheduler.model.job import USUAL_EXIT_TIMEOUT

MANY = 40


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(agenda, "_TURN_BUDGET", 60)
    monkeypatch.setattr(arrivals, "_QUEUED_AT_ONCE", 3)


def submit_many(rig, **jobspec):
    return rig.run(rig.daemon.submit(rig.submission(*[jobspec] * MANY)))


def canceling(rig, job):
    return JobCanceled(job, rig.now, 0, "root")


def test_a_cancel_is_answered_once_every_dependant_has_failed_on_disk(in_process):
    rig = in_process()
    _, root = rig.submit(nodes=1), rig.submit()
    jobs = submit_many(rig, dependencies=[f"afterok:{root}"])

    async def cancel():
        await rig.daemon.apply(canceling(rig, root))
        return rig.states(*jobs)

    assert rig.run(cancel()) == ["FAILED"] * MANY


def test_a_request_passes_a_flood_of_reports_of_which_none_is_lost(in_process):
    rig = in_process()
    jobs, waiting = submit_many(rig), rig.submit(nodes=1)

    async def flood():
        for part in sorted(rig.nodes.running):
            rig.daemon.post(PartEnded(part, rig.now, 0))
        await rig.daemon.apply(canceling(rig, waiting))
        return rig.states(*jobs)

    assert "RUN" in rig.run(flood())
    assert rig.states(*jobs, waiting) == ["COMPLETED"] * MANY + ["CANCELED"]


def test_an_exit_timeout_waits_for_the_reports_that_have_come(in_process):
    rig = in_process(nodes=3)
    wide = rig.submit(nodes=2)
    submit_many(rig)
    first, second, *others = sorted(rig.nodes.running)
    rig.nodes.report(PartEnded(first, rig.now, 256))

    async def flood():
        rig.time.stall(USUAL_EXIT_TIMEOUT + 0.5)
        for part in *others, second:
            rig.daemon.post(PartEnded(part, rig.now, 0))

    rig.run(flood())

    assert rig.store.reader.job(wide).ending["code"] == "exit"


def test_a_failed_job_is_kept_until_its_dependants_have_heard_of_it(in_process, monkeypatch):
    monkeypatch.setattr(retention, "_SWEEP_SECONDS", 1)
    rig = in_process(keep_for=1)
    root = rig.submit(nodes=1)
    jobs = submit_many(rig, dependencies=[f"afterok:{root}"])

    def crash_when_it_is_gone():
        rig.time.stall(2)  # Each turn takes that long.
        if rig.core.is_behind and not rig.stored(root):
            rig.break_disk()

    rig.daemon.on_commit.append(crash_when_it_is_gone)
    rig.nodes.end(root, exit_code=1)
    rig.restart(kill=True)

    assert set(jobs).isdisjoint(rig.nodes.jobs("launch"))


def test_a_wide_job_that_is_canceled_amid_its_launch_ends_on_every_node(in_process, monkeypatch):
    monkeypatch.setattr(router, "_PARTS_AT_ONCE", 1)
    monkeypatch.setattr(TimeSlice, "is_over", True)
    rig = in_process(nodes=20)

    async def submit_and_cancel():
        (job,) = await rig.daemon.submit(rig.submission({"nodes": 20}))
        while not rig.nodes.running:
            await asyncio.sleep(0)
        await rig.daemon.apply(canceling(rig, job))
        return job

    job = rig.run(submit_and_cancel())

    assert 0 < len(rig.nodes.running) == len(rig.nodes.jobs("stop")) < 20
    rig.nodes.end(job, signal=15)
    assert rig.states(job) == ["CANCELED"]
