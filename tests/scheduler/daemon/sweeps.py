"""Sweeps of short jobs on a daemon in this process: on its own node, or on two agents'."""

from itertools import pairwise

import orjson

from skerry.jobspec import idset
from skerry.scheduler.model.events import JobCanceled, JobChanged
from tests.scheduler.daemon.rig import USER, Rig
from tests.scheduler.fleet.memory import MemoryFleet
from tests.scheduler.fleet.swift import SwiftShepherd, work


class Sweeps:
    """Each node has room for two jobs of `cores`."""

    @property
    def successors(self):
        return list(self.core.table.successions.successors)

    @property
    def runs(self):
        return sorted(run for shepherd in self.shepherds for run in shepherd.runs)

    def began(self, since=0):
        return [run.part.job for run in self.runs if run.at > since]

    def sweep(self, *jobspecs, **how):
        jobspecs = ({"cores": self.cores} | each for each in jobspecs)
        return self.run(self.daemon.submit(self.submission(*jobspecs, **how)))

    def under_way(self, count=120, **how):
        """Return the jobs of a sweep, once some wait on a node."""
        jobs = self.sweep(*[work()] * count, **how)
        self.until(lambda: len(self.successors) >= self.many)
        return jobs

    def until(self, condition, step=0.002):
        for _ in range(2000):
            if condition():
                return
            self.time.advance(step)
        raise AssertionError("it has not come true")

    def finish(self):
        self.until(lambda: not self.core.active, 0.1)

    def change(self, job, **how):
        self.run(self.daemon.apply(JobChanged(job, self.now, USER.uid, **how)))

    def start_cancel(self, job):
        return self.time.start(self.daemon.apply(JobCanceled(job, self.now, USER.uid, USER.name)))

    def shown(self, job):
        return self.store.reader.job(job).public

    def steps(self, job):
        """The names in its event log since it was queued."""
        lines = self.store.reader.eventlog(job).splitlines()
        return [orjson.loads(line)["name"] for line in lines][4:]

    def attempts(self, job):
        last = (
            [{**shown, "t_end": shown["t_inactive"]}] if (shown := self.shown(job))["t_run"] else []
        )
        return [*self.store.reader.earlier_attempts(job), *last]

    def check_books(self):
        """Recount what the core keeps of successors."""
        table, books = self.core.table, self.core.table.successions
        listed = [id for succession in books.of.values() for id in succession.successors]
        assert sorted(listed) == sorted(books.successors)
        for id, succession in books.of.items():
            assert id == succession.holder.id and id in table.running()
        in_line = [job for job in table.active.values() if job.state == "SCHED" and job.urgency]
        paused = [job for job in in_line if job.setback and job.setback.paused_until]
        queued = sum(each.scheduler.view.waiting for each in (table.top, *table.nested.values()))
        assert len(in_line) == queued + len(paused) + len(listed)

    def check_turns(self, *, is_answered=False):
        """No job that waits goes before a successor that may yet begin, or that is not recalled."""
        successors = self.core.table.successions.successors
        waiting = [job for job in self.core.active.values() if job.id not in successors]
        waiting = [job for job in waiting if job.state == "SCHED" and not job.setback]
        for successor in successors.values():
            job, succession = successor.job, successor.succession
            if not (succession.is_overdue if is_answered else succession.is_recalled):
                own = (each for each in waiting if each.attributes.user == job.attributes.user)
                assert all(each.urgency <= job.urgency for each in waiting)
                assert all(each.id > job.id for each in own if each.urgency == job.urgency)

    def check_history(self, jobs):
        """No attempt began twice, each that began is on record, and no core had two holders."""
        parts = [run.part[:2] for run in self.runs]
        assert len(parts) == len(set(parts))
        spans, recorded = {}, set()
        for job in jobs:
            attempts = self.attempts(job)
            assert self.steps(job).count("alloc") == len(attempts)
            for each in attempts:
                recorded.add((job, each["attempt"]))
                (place,) = each["placement"]
                for core in idset.decode(place["cores"]):
                    span = each["t_run"], each["t_end"]
                    spans.setdefault((self.shown(job)["instance"], place["node"], core), []).append(
                        span
                    )
        assert recorded >= {part for part in parts if part[0] in jobs}
        for of_a_core in spans.values():
            assert all(end <= start for (_, end), (start, _) in pairwise(sorted(of_a_core)))


class OwnNode(Sweeps, Rig):
    cores, machines, many = 20, (), 12

    def __init__(self, directory, **options):
        super().__init__(directory, **options)
        self.nodes = SwiftShepherd(self.state, self.time)
        self.shepherds = [self.nodes]


class Agents(Sweeps, MemoryFleet):
    cores, many = 2, 4  # one successor for each grant

    def __enter__(self):
        super().__enter__()
        self.machines = [self.join(name, shepherd=SwiftShepherd) for name in ("n1", "n2")]
        self.shepherds = [machine.shepherd for machine in self.machines]
        self.time.advance(0.1)
        return self
