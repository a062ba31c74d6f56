"""After any history, every reader says what plain lists of the jobs and their logs would."""

import random
from dataclasses import dataclass, field

import orjson
import pytest

from skerry.jobspec import jobid
from skerry.scheduler.daemon import placement
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.eventlog import EVENT_NAMES
from skerry.scheduler.model.events import JobChanged
from skerry.scheduler.model.submission import Idempotency, User
from skerry.scheduler.store import appends, codec, ended, feed, search, writer
from skerry.scheduler.store.feed import Feed, Wanted
from skerry.scheduler.store.search import STATE_FILTERS, JobQuery
from tests.scheduler.daemon.rig import USER

USERS, NAMES, TAGS = ["ann", "bob"], ["a", "b", "c"], ["x", "y"]
SHAPES = [{"cores": 10}, {"cores": 10, "gpus": 1}, {"nodes": 2}, {"cores": 20, "nested": True}]
GROUPS = {"pending": ["depend", "sched"], "running": ["run", "cleanup"]}
TABLES = "submissions tags nesting members templates jobspecs dependencies jobs grants attempts"
TABLES += " events appends idempotency"


@dataclass
class Expected:
    user: str
    name: str
    tags: list
    owners: list  # from the inside out
    copy: int | None
    urgency: int
    state: str
    result: str | None = None
    placement: list = field(default_factory=list)
    later_lines: list = field(default_factory=list)

    def has_state(self, name):
        state = self.state.lower()
        if name in ("held", "active", "unconfirmed"):
            is_held = self.has_state("pending") and not self.urgency
            return {"held": is_held, "active": state != "inactive"}.get(name)
        is_result = state == "inactive" and name == self.result.lower()
        return is_result or state in GROUPS.get(name, [name])

    def passes(self, query):
        parent = self.owners[0] if self.owners else 0
        return (
            query.name in (None, self.name)
            and query.user in (None, self.user)
            and query.tag in (None, *self.tags)
            and (not query.states or any(map(self.has_state, query.states)))
            and query.parent in (None, *([0, *self.owners] if query.tree else [parent]))
        )


def by_job(lines):
    return sorted((line[:2] for line in lines), key=lambda line: line[0].id)


class History:
    """Does random things to a daemon, and keeps its own account of them."""

    def __init__(self, rig, seed):
        self.rig, self.rng, self.jobs, self.records = rig, random.Random(seed), {}, []
        self.listen()

    def listen(self):
        update_jobs, written = self.rig.store.writer.update_jobs, []

        def noting(records, *more):
            update_jobs(records, *more)
            written[:] = records

        def committed():
            self.records += written
            written.clear()

        self.rig.store.writer.update_jobs = noting
        self.rig.daemon.on_commit.append(committed)

    def submit(self):
        rig, rng = self.rig, self.rng
        open_ones = [id for id, each in rig.core.table.nested.items() if not each.is_closed]
        parent = rng.choice([0, *open_ones])
        shapes = [{"cores": 2}, {"cores": 2, "nested": True}] if parent else SHAPES
        after = [f"afterany:{jobid.encode(id)}" for id in list(rig.core.active)[-2:] if not parent]
        documents = [
            rng.choice(shapes)
            | {"name": rng.choice(NAMES), "retries": 1, "retry_delay": 0}
            | ({"dependencies": after} if rng.random() < 0.2 else {})
            for _ in range(rng.choice([1, 1, 3]))
        ]
        one = rig.submission(*documents)
        jobspecs = [each for each in one.jobspecs for _ in range(rng.choice([1, 1, 2, 7]))]
        new = one._replace(
            jobspecs=jobspecs,
            user=User(rng.choice(USERS), USER.uid),
            urgency=rng.choice([0, 16, 16, 16]),
            tags=rng.sample(TAGS, rng.randrange(3)),
            copies=rng.choice([None, rng.sample(range(100), len(jobspecs))]),
            idempotency=rng.choice([None, Idempotency(f"{rng.random()}", b"")]),
            parent=parent,
        )
        ids = rig.run(rig.daemon.submit(new))
        owners = [parent, *self.jobs[parent].owners] if parent else []
        for index, (id, jobspec) in enumerate(zip(ids, jobspecs, strict=True)):
            copy, state = new.copies and new.copies[index], "SCHED"
            state = "DEPEND" if jobspec.dependencies else state
            shared = new.user.name, jobspec.name, new.tags, owners
            self.jobs[id] = Expected(*shared, copy, new.urgency, state)
        if new.idempotency:
            assert rig.run(rig.daemon.submit(new)) == ids

    def act(self):
        rig, rng = self.rig, self.rng
        job, chance = rng.choice([0, *rig.core.active]), rng.random()
        running = sorted({part.job for part in rig.nodes.running})
        if chance < 0.25 or not job:
            self.submit()
        elif chance < 0.6 and running:
            rig.nodes.start(running[0])
            rig.nodes.end(*rng.sample(running, len(running) // 2 + 1), exit_code=rng.randrange(2))
        elif chance < 0.75:
            rig.cancel(job)
        elif chance < 0.85 and self.jobs[job].has_state("pending"):
            self.jobs[job].urgency = rng.choice([0, 20])
            rig.run(rig.daemon.apply(JobChanged(job, rig.now, 0, self.jobs[job].urgency)))
        elif chance < 0.9 and running:
            self.end_amid_a_failed_commit(running[0])
        elif chance < 0.95:
            rig.restart()
            self.listen()
        rig.time.advance(0.1)
        self.catch_up()

    def end_amid_a_failed_commit(self, job):
        lock = self.rig.store.database.lock

        def fail():
            raise StoreError("the disk has failed")

        lock.confirm = fail
        self.rig.nodes.end(job)
        del lock.confirm
        self.rig.time.advance(1)

    def catch_up(self):
        for record in self.records:
            job = self.jobs[record.job.id]
            job.state, job.result = record.job.state, record.job.result
            job.later_lines += [e for e in record.entries if e["name"] != "dependency-add"]
            if record.job.t_run is None:
                job.placement = []
        self.records.clear()
        for job in self.rig.core.active.values():
            if job.allocation:
                jobspec = self.rig.store.jobspecs.get(job.jobspec_id)
                cluster = self.rig.core.table.cluster_of(job)
                self.jobs[job.id].placement = placement.describe(jobspec, job.allocation, cluster)

    def remove_some(self):
        database, seq, jobs = self.rig.store.database, 0, []
        while stretch := ended.after(database, seq):
            jobs, seq = jobs + stretch.jobs, stretch.seq
        assert {job.id for job in jobs} == {
            id for id, j in self.jobs.items() if j.state == "INACTIVE"
        }
        assert len(jobs) == ended.count(database)
        if jobs := jobs[: len(jobs) // 2 + 1]:
            list(ended.remove(database, jobs))
        for job in jobs:
            del self.jobs[job.id]
            assert self.rig.store.reader.job(job.id) is None

    def check_jobs(self):
        reader = self.rig.store.reader
        for id, job in self.jobs.items():
            shown = reader.job(id).public
            for name in "user", "name", "tags", "urgency", "state", "placement":
                assert shown[name] == getattr(job, name)
            log = list(map(orjson.loads, reader.eventlog(id).splitlines()))
            assert log[len(log) - len(job.later_lines) :] == job.later_lines
            assert len(log) - len(job.later_lines) in (3, 4)
        rows = reader.active_jobs()
        active = codec.decode_jobs(rows, self.rig.store.jobspecs.get, reader.numbering())
        assert [(job.id, job.copy, job.state) for job, _ in active] == [
            (id, job.copy, job.state) for id, job in self.jobs.items() if job.state != "INACTIVE"
        ]

    def check_queries(self):
        reader, rng, ids = self.rig.store.reader, self.rng, [0, *self.jobs]
        for _ in range(30):
            query = JobQuery(
                limit=rng.choice([1, 3, 1000]),
                states=rng.sample(list(STATE_FILTERS), rng.choice([0, 0, 1, 3])),
                ids=rng.choice([(), (), (), rng.choices(ids, k=20)]),
                name=rng.choice([None, rng.choice(NAMES)]),
                tag=rng.choice([None, rng.choice(TAGS)]),
                user=rng.choice([None, rng.choice(USERS)]),
                before=rng.choice([None, rng.choice(ids)]),
                parent=rng.choice([None, 0, *{o for j in self.jobs.values() for o in j.owners}]),
                tree=rng.random() < 0.5,
            )
            passing = [id for id in reversed(self.jobs) if self.jobs[id].passes(query)]
            passing = [id for id in passing if query.before is None or id < query.before]
            passing = [id for id in passing if id in (query.ids or [id])][: query.limit]
            assert reader.jobs(query) == list(map(reader.job, passing))
        asked, after, tag = rng.choices(ids, k=30), rng.choice(ids), rng.choice(TAGS)
        tagged = [id for id, job in self.jobs.items() if tag in job.tags and id > after][:9]
        for found, expected in (
            (reader.statuses(asked), filter(None, asked)),
            (reader.statuses_of_tag(tag, after, 9), tagged),
        ):
            assert [(job.id, job.user, job.state) for job in found] == [
                (id, self.jobs[id].user, self.jobs[id].state) for id in expected
            ]

    def check_feed(self):
        reader, rng = self.rig.store.reader, self.rng
        stream, only = Feed(reader), set(rng.sample(list(self.jobs), len(self.jobs) // 8))

        def lines_after(cursor, names=frozenset()):
            wanted, lines = Wanted(lambda job: job.id in (only or [job.id]), names, only), []
            while not (page := stream.read(cursor, wanted, TimeSlice(-1), lines.append)).is_last:
                cursor = page.cursor
            return lines

        for _ in range(2):
            lines = lines_after(stream.start)
            for id in only or self.jobs:
                log = list(map(orjson.loads, reader.eventlog(id).splitlines()))
                assert [line.entry for line in lines if line.job.id == id] == log
            for names in {rng.choice(EVENT_NAMES)}, {"start", "clean"}, {"dependency-add"}:
                named = [line for line in lines if line.entry["name"] in names]
                assert lines_after(stream.start, names) == named
            if lines:
                position = rng.randrange(len(lines))
                rest = lines_after(lines[position].cursor)
                assert by_job(rest) == by_job(lines[position + 1 :])
            only = set()


@pytest.mark.parametrize("seed", range(3))
def test_the_readers_agree_with_plain_lists_and_retention_leaves_nothing(
    seed, in_process, monkeypatch
):
    for module, limit in (
        (search, "_MOST_CANDIDATES"),
        (appends, "_APPENDS_A_ROW"),
        (feed, "_AT_ONCE"),
        (feed, "_MOST_FIRST_LINES"),
        (writer, "_MEMBERS_A_ROW"),
        (ended, "_MOST_APPENDS"),
        (ended, "_MOST_GRANTS"),
    ):
        monkeypatch.setattr(module, limit, 3)
    history = History(rig := in_process(nodes=2), seed)
    for turn in range(1, 61):
        history.act()
        if turn % 20 == 0:
            history.remove_some()
        if turn % 10 == 0:
            history.check_jobs()
            history.check_queries()
            history.check_feed()

    while rig.core.active:
        for job in list(rig.core.active):
            rig.cancel(job)
        if running := {part.job for part in rig.nodes.running}:
            rig.nodes.end(*running, signal=15)
    history.catch_up()
    while history.jobs:
        history.remove_some()
    for table in TABLES.split():
        assert not rig.store.database.execute(f"SELECT * FROM {table}").fetchall(), table
