"""On-end jobs, in a daemon on virtual time."""

import pytest

from skerry.jobspec import jobid
from skerry.jobspec.errors import JobspecError
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import ForEach, JobCanceled, PartFailed
from skerry.scheduler.queue.rules import read_rules
from skerry.scheduler.service.queries import FitOptions, SubmitOptions
from skerry.scheduler.service.submissions import Bulk
from tests.scheduler.service.users import ADA, jobspec, submit, submit_copies

MAIL = {"on_end": "mail ada"}


@pytest.fixture
def rig(in_process):
    return in_process()


def told(rig, job):
    """What the on-end job was launched with."""
    variables = rig.nodes.launches[job].variables
    return jobid.decode(variables["SKERRY_ENDED_JOB"]), variables["SKERRY_ENDED_RESULT"]


def copies(rig, count, asked=MAIL, **options):
    """The ids of the copies, and of their on-end job."""
    ids = list(map(jobid.decode, submit_copies(rig, ADA, count, asked, **options)))
    assert len(ids) == count
    return ids, ids[-1] + 1


def view(rig, job):
    return rig.run(rig.runtime.services.jobs.get(ADA, jobid.encode(job)))


def test_it_runs_once_after_the_last_retry_and_across_restarts(rig):
    job = rig.submit(**MAIL, retries=1, retry_delay=0, gpus=4, duration=9999)
    rig.restart(kill=True)
    rig.nodes.end(job, exit_code=1)
    assert rig.states(job, job + 1) == ["RUN", "DEPEND"]

    rig.nodes.end(job, exit_code=1)
    rig.restart(kill=True)
    rig.nodes.end(job + 1)

    assert rig.nodes.jobs("launch") == [job, job, job + 1]
    assert told(rig, job + 1) == (job, "FAILED")
    launch = rig.nodes.launches[job + 1]
    assert launch.jobspec.tasks[0].command == ("/bin/sh", "-c", "mail ada")
    assert (launch.grant.cores.bit_count(), launch.grant.gpus) == (1, 0)
    assert launch.jobspec.duration == 600


def test_it_runs_although_its_job_was_held_and_never_ran(rig):
    job = jobid.decode(submit(rig, ADA, MAIL, urgency=0, tag=["sweep"]))

    rig.cancel(job)

    assert told(rig, job + 1) == (job, "CANCELED")
    shown = view(rig, job + 1)
    assert (shown["tags"], shown["user"], shown["on_end_of"]) == ([], "ada", jobid.encode(job))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_an_array_has_one_that_waits_for_all_and_hears_the_worst(rig, order):
    ids, last = copies(rig, 3)
    rig.nodes.report(PartFailed(rig.nodes.parts_of(ids[1])[0], rig.now, "timeout", "too slow"))
    rig.cancel(ids[2])

    for position in order:
        assert "and the rest of its array to end" in view(rig, last)["reason"]["message"]
        rig.nodes.end(ids[position])
        if position == order[0]:
            rig.restart()

    assert told(rig, last) == (ids[0], "TIMEOUT")
    assert rig.nodes.launches[last].copy is None


def test_a_result_counts_although_its_job_has_been_deleted(in_process):
    rig = in_process(keep_for=60)
    (first, second), last = copies(rig, 2)
    rig.nodes.end(first, exit_code=1)
    rig.time.advance(100)
    assert not rig.stored(first)

    rig.nodes.end(second)

    assert told(rig, last) == (first, "FAILED")
    rig.nodes.end(last)
    rig.time.advance(100)
    assert not rig.store.database.execute("SELECT * FROM on_end").fetchall()


def test_a_staged_array_has_one_too_and_a_repeated_request_adds_none(rig):
    ids, last = copies(rig, 3000, urgency=0, retry=("key", b"body"))
    rig.restart(kill=True)
    assert copies(rig, 3000, urgency=0, retry=("key", b"body"))[0] == ids

    rig.run(rig.daemon.apply(ForEach(ids, JobCanceled(0, rig.now, 0, "root"))))

    assert (list(rig.core.active), told(rig, last)) == ([last], (ids[0], "CANCELED"))


def test_each_listed_job_has_its_own_outside_the_group(rig):
    bulk = Bulk([jobspec(on_end="one"), jobspec(), jobspec(on_end="two")], together="anywhere")
    reply = rig.run(rig.runtime.services.submissions.submit_bulk(ADA, bulk, SubmitOptions()))
    first, plain, third = map(jobid.decode, reply["ids"])

    rig.nodes.end(third)

    assert rig.states(first, plain, third + 1, third + 2) == ["RUN", "RUN", "DEPEND", "RUN"]
    assert told(rig, third + 2) == (third, "COMPLETED")


def test_the_jobs_of_an_array_must_agree_and_a_fit_tries_only_them(rig):
    submissions = rig.runtime.services.submissions
    differing = Bulk([jobspec(on_end="one"), jobspec(on_end="two")], [1, 2])
    for call, options in (
        (submissions.submit_bulk, SubmitOptions()),
        (submissions.fit, FitOptions()),
    ):
        with pytest.raises(JobspecError, match="the same for all"):
            rig.run(call(ADA, differing, options))

    reply = rig.run(submissions.fit(ADA, Bulk([jobspec(**MAIL)]), FitOptions()))

    assert (reply["fits"], len(reply["results"]), rig.core.active) == (True, 1, {})


def test_it_keeps_within_its_jobs_queue(in_process):
    short = {"limits": {"duration": "2m"}, "caps": {"jobs": 1, "gpus": 1}}
    rig = in_process(rules=read_rules({"queues": {"short": short, "other": {}}}))
    job = rig.submit(**MAIL, queue="short", gpus=1)

    rig.nodes.end(job)

    launched = rig.nodes.launches[job + 1].jobspec
    assert (launched.queue, launched.duration) == ("short", 120)


def test_it_is_refused_with_its_job(rig):
    rig.break_disk()
    with pytest.raises(StoreError):
        copies(rig, 2)
    rig.mend_disk()
    rig.time.advance(10)

    assert (rig.core.active, rig.nodes.jobs("launch")) == ({}, [])
