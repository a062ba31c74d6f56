"""No order of real events takes a job off the table of its steps, or leaves one behind."""

import random
from contextlib import closing
from typing import get_args

from skerry.scheduler.model import events
from skerry.scheduler.model.commands import Start
from skerry.scheduler.model.events import open_parts
from tests.scheduler.core.bench import Bench
from tests.scheduler.core.store import Store
from tests.scheduler.history import History, for_each_seed
from tests.scheduler.match.build import copies, machine

SEEDS, TURNS = 12, 80
FAILURES = [*get_args(events.FailureType), *["node-unfit"] * 5]


class Disorder:
    """Takes turns as a daemon does, while nodes repeat themselves and commits fail."""

    def __init__(self, seed, store):
        self.rng, self.store = random.Random(seed), store
        limited = {"ends_at": 500, "length": 500, "is_private": True, "carries_over": seed % 8 == 0}
        self.history = History(seed, **(limited if seed % 4 == 0 else {}))
        self.bench, self.history.is_plain = self.history.bench, False
        self.parts = []  # all that were ever launched, each with whether it runs a script

    def report(self):
        rng, now = self.rng, self.bench.now
        running = {part for job in self.bench.running for part in open_parts(job)}
        current = [each for each in self.parts if each[0] in running]
        part, is_script = rng.choice(current if current and rng.random() < 0.9 else self.parts)
        failure = rng.choice([each for each in FAILURES if is_script or each != "wait-timeout"])
        reports = [
            *[events.PartStarted(part, now)] * 2,
            *[events.PartEnded(part, now, rng.choice([0, 0, 15, 256, None]))] * 2,
            events.PartFailed(part, now, failure, "it was made to fail"),
            events.PartNoted(part, "output is missing", is_loss=True),
            events.PartAtBarrier(part, 1, {}, 2),
        ]
        ends = [events.ScriptEnded(part, now, rng.choice([0, 0, 256]))] * 8
        return rng.choice(reports + ends if is_script else reports)

    def some_events(self):
        rng, now, rank = self.rng, self.bench.now, self.rng.randrange(3)
        draw, job = rng.random(), rng.choice([0, *self.bench.core.active])
        if draw < 0.68 and self.parts:
            return [self.report()]
        if draw < 0.75:
            limit = rng.choice([0, 9, 90])
            return [
                events.LimitChanged(job, now, limit, "key"),
                events.JobSignaled(job, now, 0, 10),
            ]
        if draw < 0.82:
            return [events.JobCanceled(job, now, 0, "root")] * rng.randint(1, 2)
        if draw < 0.87:
            return [events.JobChanged(job, now, 0, rng.choice([0, 16, 20]), rng.choice([None, 9]))]
        if draw < 0.91:
            return [events.NodeWentDown(rank, "silent"), events.NodeLost(rank, now, "it was lost")]
        if draw < 0.912:
            return [events.InstanceEnding(now, "its time is up")]
        if draw < 0.925:
            return [events.HardwareChanged(copies(machine(rng.choice([4, 6]), 2), 3))]
        return [events.NodeCameUp(rank)]

    def turn(self):
        rng, bench, core, new = self.rng, self.bench, self.bench.core, []
        bench.now += rng.choice([0, 0, 1, 5, 30])
        may_start, commit_fails = not core.outbox, rng.random() < 0.15
        if rng.random() < 0.6:
            new, ties = self.history.new_jobs(rng)
            ties |= {"submission_id": new[0].id} if ties else {}
            more = rng.choice([{}, {}, {"nested": True, "waits": True}, {"grace": 100}])
            for job in new:
                job.attributes = job.attributes._replace(**ties, **more)
            if not commit_fails:
                self.store.add(new)
            core.handle(events.JobsSubmitted(new, bench.outcomes | core.outbox.outcomes()))
        for _ in range(rng.choice([0, 1, 1, 3])):
            for event in self.some_events():
                if getattr(event, "job", None) not in [job.id for job in new]:
                    core.handle(event)
        if may_start:
            core.handle(events.ClockTicked(bench.now))
        if commit_fails:
            core.outbox.commands()
            if new:
                core.retract(new)
            return
        self.commit()
        if rng.random() < 0.06:
            if rng.random() < 0.5:  # as formats 1 and 2 left them
                self.store.database.execute("UPDATE jobs SET memo = NULL")
            self.store.restart(bench)

    def commit(self):
        outbox = self.bench.core.outbox
        self.store.commit(commands := outbox.commands())
        self.bench.outcomes |= outbox.outcomes()
        outbox.clear()
        for job in (command.job for command in commands if isinstance(command, Start)):
            for number, part in enumerate(open_parts(job)):
                self.parts.append((part, job.attributes.nested and not number))

    def end_all(self):
        core, now = self.bench.core, self.bench.now
        for job in list(core.active):
            core.handle(events.JobCanceled(job, now, 0, "root"))
        for part in [part for job in self.bench.running for part in open_parts(job)]:
            core.handle(events.PartEnded(part, now, 15))
        self.commit()


def check(seed):
    with closing(Store()) as store:
        disorder = Disorder(seed, store)
        for _ in range(TURNS):
            disorder.turn()
        disorder.end_all()

        assert not disorder.bench.core.active
        assert not disorder.bench.resources.held
        assert {job["state"] for job in store.contents()["jobs"]} == {"INACTIVE"}


def test_repeated_and_late_reports_failed_commits_and_restarts_leave_no_job_behind():
    for_each_seed(range(SEEDS), check)


def test_a_node_is_not_given_whole_while_a_job_runs_whose_cores_have_vanished():
    bench = Bench(machine(2))
    first, stranded = bench.submit("slot>core"), bench.submit("slot>core")
    bench.tell(events.HardwareChanged(copies(machine(1), 1)))
    bench.finish(first)

    whole = bench.submit("slot>node")
    assert whole.state == "SCHED"
    bench.finish(stranded)

    assert whole.state == "RUN"
