"""Reading and changing single jobs, with no HTTP, on a clock that the test drives."""

import asyncio
from functools import partial
from typing import get_args

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import JobCanceled
from skerry.scheduler.model.job import JobState, Result
from skerry.scheduler.model.submission import UnsatisfiableError
from skerry.scheduler.model.views.jobs import JobView, PublicJobFields, ResultName, StateName
from skerry.scheduler.queue.rules import read_rules
from skerry.scheduler.service import jobs as job_service
from skerry.scheduler.service.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    NotFoundError,
)
from skerry.scheduler.service.queries import JobFilter
from skerry.scheduler.service.time_limits import NewLimit
from tests.scheduler.service.users import ADA, ADMIN, BOB, WHOLE_NODE, end, submit, submit_copies


@pytest.fixture
def rig(in_process):
    queue = {"default": True, "defaults": {"duration": "1h"}, "limits": {"duration": "2h"}}
    return in_process(rules=read_rules({"queues": {"batch": queue}}))


@pytest.fixture
def jobs(rig):
    return rig.runtime.services.jobs


def test_the_views_name_the_states_and_results_that_the_core_has():
    assert get_args(StateName) == tuple(JobState)
    assert get_args(ResultName) == tuple(Result)


def test_another_user_sees_the_public_fields_and_nothing_inside(rig, jobs):
    output = {"output": {"stdout": {"type": "file", "path": "/secret/out"}}}
    id = submit(rig, ADA, {"command": ["train", "--key", "secret"], "shell_options": output})

    own, others = (rig.run(jobs.get(caller, id)) for caller in (ADA, BOB))

    assert own == rig.run(jobs.get(ADMIN, id))
    assert own.keys() == others.keys() == JobView.__required_keys__
    assert (own["command"][-1], own["stdout_path"]) == ("secret", "/secret/out")
    for field, value in others.items():
        assert value == own[field] if field in PublicJobFields.__required_keys__ else not value
    for read in jobs.jobspec, jobs.attempts:
        with pytest.raises(ForbiddenError, match="belongs to ada"):
            read(BOB, id)
    processes = rig.runtime.services.nodes.processes
    for act in jobs.cancel, jobs.release, jobs.update, jobs.acknowledge, jobs.eventlog, processes:
        with pytest.raises(ForbiddenError, match="belongs to ada"):
            rig.run(act(BOB, id))


@pytest.mark.parametrize("id", ["f2B7xYz", "no id", str(2**64 - 1)])
def test_an_id_of_no_job_is_not_found(rig, jobs, id):
    with pytest.raises(NotFoundError):
        rig.run(jobs.get(ADA, id))


def test_a_wait_returns_when_the_job_ends_or_the_time_is_up(rig, jobs):
    id, began = submit(rig, ADA), rig.now

    assert rig.run(jobs.get(ADA, id, wait=20))["state"] == "RUN"
    assert rig.now - began == pytest.approx(20, abs=0.1)

    waiting = rig.time.start(jobs.get(ADA, id, wait=600))
    end(rig, id, exit_code=3)
    assert (waiting.result()["result"], waiting.result()["exit_code"]) == ("FAILED", 3)


def test_a_release_gives_back_the_urgency_that_only_an_admin_could_give(rig, jobs):
    running, id = submit(rig, ADA, WHOLE_NODE), submit(rig, ADA)
    with pytest.raises(ForbiddenError):
        rig.run(jobs.update(ADA, id, urgency=17))
    rig.run(jobs.update(ADMIN, id, urgency=30))

    assert rig.run(jobs.update(ADA, id, urgency=25))["urgency"] == 25
    assert rig.run(jobs.update(ADA, id, urgency=0))["reason"]["code"] == "held"
    assert rig.run(jobs.release(ADA, id))["urgency"] == 25

    with pytest.raises(ConflictError, match="is not held"):
        rig.run(jobs.release(ADA, id))
    with pytest.raises(ConflictError, match="has started"):
        rig.run(jobs.update(ADA, running, urgency=0))
    with pytest.raises(ForbiddenError):
        rig.run(jobs.update(ADA, running, urgency=17))


def test_a_new_time_limit_is_held_to_the_queues(rig, jobs):
    id = submit(rig, ADA, urgency=0)

    assert rig.run(jobs.update(ADA, id, limit=NewLimit(7200)))["duration"] == 7200
    for duration in 7201, 0:
        with pytest.raises(UnsatisfiableError) as refused:
            rig.run(jobs.update(ADA, id, limit=NewLimit(duration)))
        assert refused.value.reason["code"] == "over_limit"


def test_pages_hold_each_job_once_and_nested_ones_only_if_asked(rig, jobs):
    owner = submit(rig, ADA, {"nested": True})
    inside, copies = submit(rig, ADA, instance=owner), submit_copies(rig, BOB, 4, urgency=0)

    def ids(**wanted):
        page = rig.run(jobs.page(ADA, JobFilter(limit=2, **wanted)))
        rest = ids(**wanted | {"cursor": page["next"]}) if page["next"] else []
        return [job["id"] for job in page["jobs"]] + rest

    assert ids() == [*reversed(copies), owner]
    assert ids(tree=True) == [*reversed(copies), inside, owner]
    assert ids(instance=owner) == ids(id=[inside]) == [inside]
    assert ids(state=["HELD"]) == ids(user="bob") == copies[::-1]
    with pytest.raises(InvalidError, match="did you mean 'running'"):
        ids(state=["runing"])


def test_each_attempt_is_listed_and_r_is_that_of_the_last(rig, jobs):
    id = submit(rig, ADA, {"cores": 2, "retries": 1}, urgency=0)
    assert jobs.attempts(ADA, id) == {"attempts": []}
    with pytest.raises(NotFoundError, match="has no R"):
        jobs.resource_set(ADA, id)

    rig.run(jobs.release(ADA, id))
    rig.nodes.start(jobid.decode(id))
    end(rig, id, exit_code=1)
    rig.time.advance(600)

    first, second = jobs.attempts(ADA, id)["attempts"]
    assert (first["result"], first["exit_code"], first["reason"]["code"]) == ("FAILED", 1, "exit")
    assert (second["attempt"], second["t_end"], second["result"]) == (2, None, None)
    execution = jobs.resource_set(ADA, id)["execution"]
    assert (execution["starttime"], execution["nslots"]) == (second["t_run"], 1)


def test_an_instance_remembers_a_failure_until_it_is_acknowledged(rig, jobs):
    owner = submit(rig, ADA, {"nested": True})
    id = submit(rig, ADA, instance=owner)
    with pytest.raises(ConflictError, match="has not ended"):
        rig.run(jobs.acknowledge(ADA, id))

    end(rig, id, exit_code=2)

    (failure,) = rig.run(jobs.failures(ADA, owner))["failures"]
    assert (failure["id"], failure["exit_code"], failure["acknowledged"]) == (id, 2, False)
    rig.run(jobs.acknowledge(ADA, id))
    assert rig.run(jobs.failures(ADA, owner))["failures"][0]["acknowledged"]
    assert rig.run(jobs.failures(ADA)) == {"failures": None}
    with pytest.raises(ForbiddenError):
        rig.run(jobs.failures(BOB, owner))


def test_a_list_leaves_out_a_job_that_stops_waiting_before_its_turn(rig, jobs, monkeypatch):
    monkeypatch.setattr(job_service, "TimeSlice", partial(TimeSlice, 0))
    running, oldest, *waiting = submit_copies(rig, ADA, 40, WHOLE_NODE)

    async def list_while_one_is_canceled():
        listing = asyncio.ensure_future(jobs.page(ADA, JobFilter(state=["sched"])))
        await asyncio.sleep(0)
        await rig.daemon.apply(JobCanceled(jobid.decode(oldest), rig.now, 0, "root"))
        assert not listing.done()
        return (await listing)["jobs"]

    listed = rig.run(list_while_one_is_canceled())

    assert [job["id"] for job in listed] == waiting[::-1]
    assert {tuple(job["reason"]["held_by"]) for job in listed} == {(running,)}


def test_a_change_that_another_overtakes_does_not_say_that_its_job_has_started(rig, jobs):
    submit(rig, ADA, WHOLE_NODE)
    id = submit(rig, ADA, WHOLE_NODE)

    async def both():
        updates = (jobs.update(ADA, id, urgency) for urgency in (4, 8))
        return await asyncio.gather(*updates, return_exceptions=True)

    first, second = rig.run(both())

    assert "changed meanwhile" in str(first) and second["urgency"] == 8
