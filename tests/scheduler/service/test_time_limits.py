"""Who may give a running job which time limit, and all that follows it."""

import asyncio
import json
from signal import SIGUSR1

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.parts import Notice, TimeLimit
from skerry.scheduler.model.submission import UnsatisfiableError
from skerry.scheduler.queue.rules import read_rules
from skerry.scheduler.service.errors import ConflictError, ForbiddenError
from skerry.scheduler.service.selections import Selection
from skerry.scheduler.service.time_limits import LimitRules, NewLimit
from tests.scheduler.service.users import ADA, ADMIN, BOB, WHOLE_NODE, end, submit

HOUR = 3600
QUEUES = {"queues": {"batch": {"default": True, "limits": {"duration": "4h"}}}}
WARNED = {"shell_options": {"signal": {"signum": int(SIGUSR1), "timeleft": 60}}}


@pytest.fixture
def rig(in_process):
    return in_process()


def start(rig, asked, **options):
    id = submit(rig, ADA, asked, **options)
    rig.nodes.start(jobid.decode(id))
    return id


def update(rig, id, *limit, caller=ADA):
    return rig.run(rig.runtime.services.jobs.update(caller, id, limit=NewLimit(*limit)))


def view(rig, id):
    return rig.run(rig.runtime.services.jobs.get(ADMIN, id))


def on_its_node(rig, id):
    return rig.nodes.limits[jobid.decode(id)]


def test_a_new_limit_reaches_the_view_r_the_log_and_the_node_with_its_warning(rig):
    id, jobs = start(rig, {"duration": HOUR} | WARNED), rig.runtime.services.jobs
    rig.time.advance(100)

    job = update(rig, id, 2 * HOUR)

    assert (job["duration"], job["expiration"]) == (2 * HOUR, job["t_run"] + 2 * HOUR)
    assert jobs.resource_set(ADA, id)["execution"]["expiration"] == job["expiration"]
    assert on_its_node(rig, id) == TimeLimit(2 * HOUR, [Notice(SIGUSR1, 2 * HOUR - 60)])
    *_, asked, moved = map(json.loads, rig.run(jobs.eventlog(ADA, id)).splitlines())
    assert asked["context"] == {"attributes.system.duration": 2 * HOUR}
    assert (moved["name"], moved["context"]) == (
        "resource-update",
        {"expiration": job["expiration"]},
    )


def test_a_limit_can_be_given_and_removed_and_the_estimates_follow(rig):
    running, waiting = start(rig, WHOLE_NODE), submit(rig, BOB, WHOLE_NODE)

    expiration = update(rig, running, HOUR)["expiration"]
    assert view(rig, waiting)["reason"]["estimated_start"] == expiration
    assert update(rig, running, 0, caller=ADMIN)["expiration"] is None
    assert view(rig, waiting)["reason"]["estimated_start"] is None
    assert on_its_node(rig, running).seconds == 0


def test_an_owner_stays_within_the_queues_limit_but_may_shorten_what_an_admin_gave(in_process):
    rig = in_process(rules=read_rules(QUEUES))
    id = start(rig, {"duration": HOUR})

    for limit in (5 * HOUR,), (0,), (3.5 * HOUR, True):
        with pytest.raises(UnsatisfiableError, match="the queue batch allows"):
            update(rig, id, *limit)
    with pytest.raises(ForbiddenError):
        update(rig, id, 60, caller=BOB)
    assert update(rig, id, 9 * HOUR, caller=ADMIN)["duration"] == 9 * HOUR
    assert update(rig, id, 8 * HOUR)["duration"] == 8 * HOUR


def test_an_owner_may_use_the_gap_before_a_reservation_and_only_an_admin_more(rig):
    start(rig, {"cores": 20, "duration": 2 * HOUR})
    short, waiting = start(rig, {"duration": HOUR}), submit(rig, BOB, WHOLE_NODE)

    assert update(rig, short, 2 * HOUR)["duration"] == 2 * HOUR
    for seconds in 2 * HOUR + 1, 0:
        with pytest.raises(
            ConflictError, match=f"would delay {waiting} of bob, due to start in 2h"
        ):
            update(rig, short, seconds)
    later = update(rig, short, 3 * HOUR, caller=ADMIN)["expiration"]
    assert view(rig, waiting)["reason"]["estimated_start"] == later


def test_a_reservation_may_move_to_another_node_but_one_call_cannot_take_both(in_process):
    rig = in_process(nodes=2)
    ids = [start(rig, WHOLE_NODE | {"duration": HOUR}) for _ in range(2)]
    submit(rig, BOB, WHOLE_NODE)

    async def extend_both():
        updating = rig.runtime.services.selections.update
        reply = await updating(ADA, Selection.of_ids(ids), limit=NewLimit(HOUR, True))
        return reply.frame["updated"], [job async for some in reply.slices for job in some["jobs"]]

    count, (first, second) = rig.run(extend_both())

    assert count == 1 and "refusal" not in first and "would delay" in second["refusal"]
    assert [view(rig, id)["duration"] for id in ids] == [2 * HOUR, HOUR]


def test_an_owners_long_trial_holds_up_no_other_kind_of_change(rig, monkeypatch):
    tried, other = (start(rig, {"duration": HOUR}) for _ in range(2))
    has_begun, may_end = asyncio.Event(), asyncio.Event()
    jobs, try_extension = rig.runtime.services.jobs, LimitRules.try_extension

    async def slowly(*arguments):
        await try_extension(*arguments)
        has_begun.set()
        await may_end.wait()

    async def change_meanwhile():
        extending = asyncio.create_task(jobs.update(ADA, tried, limit=NewLimit(60, True)))
        await has_begun.wait()
        await jobs.update(ADMIN, tried, limit=NewLimit(HOUR, True))
        await jobs.update(ADA, other, limit=NewLimit(600))
        may_end.set()
        await extending

    monkeypatch.setattr(LimitRules, "try_extension", slowly)
    with pytest.raises(ConflictError, match="changed meanwhile"):
        rig.run(change_meanwhile())

    assert [view(rig, id)["duration"] for id in (tried, other)] == [2 * HOUR, 600]


def test_a_claim_is_in_the_way_only_of_removing_a_limit(rig):
    start(rig, {"cores": 20})
    limited = start(rig, {"duration": HOUR})
    submit(rig, BOB, WHOLE_NODE)

    assert update(rig, limited, 2 * HOUR)["duration"] == 2 * HOUR
    with pytest.raises(ConflictError, match="would delay"):
        update(rig, limited, 0)


def test_a_limit_that_has_passed_and_a_job_that_is_ending_are_refused(rig):
    id = start(rig, {"duration": 3 * HOUR})
    rig.time.advance(HOUR)

    with pytest.raises(ConflictError, match="has run for 1h already"):
        update(rig, id, HOUR - 1, caller=ADMIN)
    rig.cancel(jobid.decode(id))
    with pytest.raises(ConflictError, match="is ending"):
        update(rig, id, 4 * HOUR)
    assert view(rig, id)["duration"] == 3 * HOUR


@pytest.mark.parametrize("urgency", [0, 16], ids=["waiting", "running"])
def test_time_is_added_once_for_each_key_also_at_once_and_after_a_restart(rig, urgency):
    id = submit(rig, ADA, {"duration": HOUR}, urgency=urgency)

    async def add(*keys):
        limits = (NewLimit(60, True, key) for key in keys)
        await asyncio.gather(*(rig.runtime.services.jobs.update(ADA, id, limit=n) for n in limits))

    rig.run(add("a", "a", "b"))
    rig.restart(kill=True)
    rig.run(add("a", "c"))

    assert view(rig, id)["duration"] == HOUR + 180


def test_an_addition_that_could_not_be_stored_is_not_made_again(rig):
    id = start(rig, {"duration": HOUR})
    rig.break_disk()
    for _ in range(2):
        with pytest.raises(StoreError):
            update(rig, id, 60, True, "key")
    rig.mend_disk()
    rig.time.advance(2)

    assert update(rig, id, 60, True, "key")["duration"] == HOUR + 60
    assert on_its_node(rig, id).seconds == HOUR + 60


def test_nothing_can_be_added_to_no_limit(rig):
    with pytest.raises(ConflictError, match="no time limit to add to"):
        update(rig, start(rig, {}), 60, True)


def test_a_restart_tells_the_node_again_and_a_retry_keeps_the_limit(rig):
    id = start(rig, {"duration": HOUR, "retries": 1, "retry_delay": 0})
    update(rig, id, 2 * HOUR)
    rig.nodes.limits.clear()

    rig.restart(kill=True)
    assert on_its_node(rig, id).seconds == 2 * HOUR
    end(rig, id, exit_code=1)
    launch = rig.nodes.launches[jobid.decode(id)]
    assert (launch.key.attempt, launch.jobspec.duration) == (2, 2 * HOUR)


def test_the_jobs_of_an_instance_follow_its_end_at_any_depth(rig):
    outer = start(rig, {"cores": 8, "duration": HOUR, "nested": True} | WARNED)
    middle = start(rig, {"cores": 4, "nested": True}, instance=outer)
    cut, short = (start(rig, {"duration": each}, instance=middle) for each in (2 * HOUR, 600))

    expiration = update(rig, outer, 1.5 * HOUR)["expiration"]
    assert [view(rig, id)["expiration"] for id in (middle, cut)] == [expiration] * 2
    warning = Notice(SIGUSR1, 1.5 * HOUR - 60, is_own=False)
    assert on_its_node(rig, cut) == TimeLimit(1.5 * HOUR, [warning])
    assert on_its_node(rig, short).seconds == 600

    assert "its instance ends in 1h 30m" in update(rig, short, 3 * HOUR)["warnings"][0]
    update(rig, outer, 0)
    assert [on_its_node(rig, id) for id in (cut, short)] == [(2 * HOUR, []), (3 * HOUR, [])]


def test_a_job_that_runs_no_task_holds_its_resources_for_its_new_limit(in_process):
    rig = in_process(scripted=False, exec="none")
    longer, shorter = (submit(rig, ADA, {"duration": 100}) for _ in range(2))
    update(rig, longer, 200)
    update(rig, shorter, 50)

    rig.time.advance(60)
    assert view(rig, shorter)["result"] == "COMPLETED"
    rig.time.advance(100)
    assert view(rig, longer)["state"] == "RUN"
    rig.time.advance(50)
    assert view(rig, longer)["result"] == "COMPLETED"
