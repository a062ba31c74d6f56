"""Random histories that mix instances, dependencies, groups, caps, retries and preemption."""

from collections import Counter

import pytest

from skerry.scheduler.model.events import (
    ClockTicked,
    JobsSubmitted,
    ScriptEnded,
    open_parts,
)
from tests.scheduler.core.mixed import History, Sweeping


@pytest.mark.parametrize("seed", range(12))
def test_the_books_hold_and_nothing_is_left_behind(seed):
    history = History(seed)
    bench = history.bench
    for _ in range(150):
        history.step()
        history.check()

    for job in list(bench.core.active.values()):
        bench.cancel(job)
    bench.let_stop()

    assert all(job.result for job in history.jobs)
    assert not (bench.core.active or bench.table.nested or bench.table.dependencies.unmet)
    queue = bench.scheduler.view
    assert not (bench.resources.held or queue.is_preempting or queue.waiting)


@pytest.mark.parametrize("seed", [49, 62, 156, 189])
def test_no_job_starts_and_yields_over_and_over_while_nothing_else_happens(seed):
    history = Sweeping(seed)
    bench = history.bench
    for _ in range(60):
        history.step()
        for _ in range(12):
            bench.let_stop()
            bench.advance(bench.now + 0.05)
            if not bench.stopping:
                break
        assert not bench.stopping


@pytest.mark.parametrize("seed", range(5))
def test_new_jobs_that_could_not_be_stored_leave_no_trace(seed):
    history = History(seed)
    bench = history.bench
    for _ in range(60):
        history.step()
        before, jobs = set(bench.core.active), history.new_jobs()
        bench.handle(JobsSubmitted(jobs))
        may_yield = any(job.attributes.preemptible_after is not None for job in bench.running)
        if not bench.waiting[: -len(jobs)] and not may_yield:
            bench.handle(ClockTicked(bench.now))

        bench.core.retract(jobs)

        assert set(bench.core.active) == before
        bench.tell()
        history.check()


class Leaving(History):
    """Its instances' scripts exit with 0 at any time, and leave their jobs behind."""

    def _job(self, terms, is_alone):
        job = super()._job(terms, is_alone)
        is_owner = job.attributes.nested or self.rng.random() < 0.2
        job.attributes = job.attributes._replace(nested=is_owner, waits=is_owner)
        return job

    def step(self):
        super().step()
        bench = self.bench
        for nest in list(bench.table.nested.values()):
            if nest.owner.open_ranks and self.rng.random() < 0.1:
                bench.tell(ScriptEnded(open_parts(nest.owner)[0], bench.now, 0))
            if nest.is_closed and nest.owner.state == "RUN":  # It has been dismissed.
                bench.finish(nest.owner)


def test_a_script_completes_only_if_its_jobs_did_and_waits_only_while_any_is_left():
    endings = Counter()
    for seed in range(12):
        history = Leaving(seed)
        for _ in range(150):
            history.step()
            for nest in history.bench.table.nested.values():
                assert nest.jobs or nest.is_closed or not nest.awaits_jobs

        owners = {job.id: job for job in history.jobs if job.attributes.nested and job.attempt == 1}
        for job in history.jobs:
            if (owner := owners.get(job.attributes.parent)) and owner.t_inactive is not None:
                endings[owner.reason["code"] if owner.reason else None] += 1
                if owner.result == "COMPLETED" and job.result != "COMPLETED":
                    assert job.reason["scheme"] in ("afternotok", "afterexcept")
    assert endings[None] and endings["jobs_failed"]
