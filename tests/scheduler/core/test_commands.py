"""What the core tells the daemon to store and to do."""

import signal
from math import inf

import pytest
from msgspec.structs import asdict

from skerry.jobspec.model import Retry
from skerry.scheduler.model.commands import (
    Forget,
    Record,
    RecordAllocation,
    RecordAttempt,
    RecordChange,
    RecordDrain,
    RecordUndrain,
    Start,
    Stop,
)
from skerry.scheduler.model.events import (
    ClockTicked,
    JobCanceled,
    JobChanged,
    JobsSubmitted,
    NodeCameUp,
    NodeDrained,
    NodeLost,
    NodeUndrained,
    PartEnded,
    PartKey,
    PartNoted,
    PartStarted,
)
from skerry.scheduler.model.job import JobSnapshot
from skerry.scheduler.model.parts import Halt
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import copies, machine

ONE, WIDE = "slot>core", "node[2]>slot>core"


def kinds(commands):
    return [type(command) for command in commands]


def logged(record):
    return [entry["name"] for entry in record.entries]


def test_events_and_commands_compare_by_type_and_cannot_be_changed():
    assert NodeUndrained(0) == NodeUndrained(0) != NodeCameUp(0)
    assert Forget(PartKey(1, 1, 0)) != (PartKey(1, 1, 0),)
    with pytest.raises(AttributeError, match="immutable"):
        RecordUndrain("node0").node = "node1"


def test_a_job_that_only_waits_needs_no_command():
    bench = Bench(machine(1))
    bench.submit(ONE)

    assert bench.tell(JobsSubmitted([bench.job(ONE)])) == []


def test_a_start_is_stored_with_its_allocation_before_it_is_launched():
    bench = Bench(machine(2))
    job = bench.job(ONE)

    record, allocation, start = bench.handle(JobsSubmitted([job]), ClockTicked(5))

    assert (record.job.state, record.job.t_run, logged(record)) == ("RUN", 5, ["alloc"])
    assert allocation == RecordAllocation(record.job, job.allocation, bench.resources.cluster)
    assert start == Start(record.job, job.allocation, bench.resources.cluster, (), ((0, inf),))


def test_a_nested_job_is_stored_in_its_instances_terms_and_launched_in_the_clusters():
    bench = Bench(machine(2))
    bench.submit(ONE)
    owner = bench.submit(ONE, 100, nested=True)

    job = bench.job(ONE, parent=owner.id)
    _, stored, start = bench.handle(JobsSubmitted([job]), ClockTicked(0))

    assert (stored.allocation.grants[0].cores, start.allocation.grants[0].cores) == (0b1, 0b10)
    assert [each.job for each in start.owners] == [owner.id]
    assert [at for _, at in start.stops] == [100, 100]


def test_a_batch_has_one_record_of_a_job_with_all_that_happened_to_it():
    bench = Bench(machine(1))
    job = bench.job(ONE)
    bench.handle(JobsSubmitted([job]), ClockTicked(0))
    part = PartKey(job.id, 1, 0)

    record, forget = bench.handle(PartStarted(part, 1), PartEnded(part, 2, 0))

    assert logged(record) == ["start", "finish", "release", "free", "clean"]
    assert (record.job.state, record.job.result, forget) == ("INACTIVE", "COMPLETED", Forget(part))
    assert bench.handle(PartEnded(part, 2, 0)) == [Forget(part)]


def test_a_command_keeps_its_values_whatever_becomes_of_its_job():
    bench = Bench(copies(machine(1), 2))
    job = bench.job(WIDE)
    commands = bench.handle(JobsSubmitted([job]), ClockTicked(0))
    before = repr(commands)

    bench.tell(PartNoted(PartKey(job.id, 1, 0), "its disk is slow"))
    bench.finish(job, status=256)

    assert repr(commands) == before


def test_a_snapshot_has_each_value_under_the_jobs_own_name():
    job = Bench(machine()).job(ONE)
    values = {name: frozenset([name]) for name in JobSnapshot.__struct_fields__}
    for name, value in values.items():
        setattr(job, name, value)

    assert asdict(job.snapshot()) == values


def test_a_cancel_stops_each_open_part_once():
    bench = Bench(copies(machine(1), 3))
    job = bench.submit("node[3]>slot>core")
    bench.tell(PartEnded(PartKey(job.id, 1, 1), 0, 0))
    cancel = JobCanceled(job.id, 1, 0, "root")

    _, *stops = bench.handle(cancel, cancel)

    assert stops == [Stop(PartKey(job.id, 1, rank), Halt(signal.SIGTERM)) for rank in (0, 2)]


def test_a_failed_attempt_is_closed_before_the_next_is_launched():
    bench = Bench(machine(1))
    job = bench.submit(ONE, retry=Retry(1, delay=0))

    commands = bench.handle(PartEnded(PartKey(job.id, 1, 0), 3, 256), ClockTicked(3))

    assert kinds(commands) == [Record, RecordAttempt, Forget, RecordAllocation, Start]
    assert (commands[1].attempt, commands[-1].job.attempt) == (1, 2)


def test_each_change_is_stored_with_the_values_that_it_gave():
    bench = Bench(machine(1))
    job = bench.submit(ONE, 60, urgency=0)

    _, *changes = bench.handle(*(JobChanged(job.id, 0, 0, urgency) for urgency in (20, 20, 0)))

    assert changes == [RecordChange(job.id, 20, 60), RecordChange(job.id, 0, 60)]


def test_drains_are_stored_by_the_nodes_name():
    commands = Bench(machine()).handle(NodeDrained(0, "a bad fan"), NodeUndrained(0))

    assert commands == [RecordDrain("node0", "", "a bad fan"), RecordUndrain("node0")]


def test_a_job_that_loses_its_node_while_commits_fail_is_not_launched():
    bench = Bench(machine(1))
    core, job = bench.core, bench.job(ONE)
    core.handle(JobsSubmitted([job]))
    core.handle(ClockTicked(0))
    assert Start in kinds(core.outbox.commands())

    core.handle(NodeLost(0, 1, "it fell silent"))

    assert kinds(commands := core.outbox.commands()) == [Record, Stop, Forget]
    assert logged(commands[0]) == ["alloc", "exception", "release", "free", "clean"]
    assert job.id in core.outbox
    assert core.outbox.outcomes()[job.id].result == "FAILED"


def test_retracting_new_jobs_drops_their_commands_and_keeps_the_others():
    bench = Bench(machine(1))
    core, old, new = bench.core, bench.submit(ONE), bench.job(ONE)
    part = PartKey(old.id, 1, 0)
    for event in JobsSubmitted([new]), PartEnded(part, 1, 0), ClockTicked(1):
        core.handle(event)

    core.retract([new])

    record, forget = core.outbox.commands()
    assert (record.job.id, forget) == (old.id, Forget(part))
