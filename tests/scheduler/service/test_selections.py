"""Many jobs at once, with no HTTP, on a clock that the test drives."""

from functools import partial

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.core import agenda
from skerry.scheduler.model import events
from skerry.scheduler.service import changes, selections
from skerry.scheduler.service.errors import ForbiddenError, NotFoundError
from skerry.scheduler.service.selections import EVERYONE, Selection
from tests.scheduler.service.users import ADA, ADMIN, BOB, WHOLE_NODE, end, submit, submit_copies

SWEEP = Selection({}, "sweep")


@pytest.fixture
def rig(in_process, monkeypatch):
    monkeypatch.setattr(selections, "SLICE", 2)
    return in_process()


@pytest.fixture
def many(rig):
    return rig.runtime.services.selections


@pytest.fixture
def one_a_turn(monkeypatch):
    monkeypatch.setattr(agenda, "_TURN_BUDGET", 1)
    for module in events, changes:
        monkeypatch.setattr(module, "MOST_AT_ONCE", 1)


async def whole(use_case):
    view, slices = await use_case
    async for some in slices:
        view["jobs"] += some["jobs"]
        view["unknown"] += some["unknown"]
    return view


def test_ids_keep_their_order_and_those_of_no_job_are_listed_as_written(rig, many):
    first, second, third = submit_copies(rig, ADA, 3)
    asked = Selection.of_ids([third, "f2B7xYz", jobid.decode(first), "no id", third, second])

    found = rig.run(whole(many.status(BOB, asked)))

    assert [job["id"] for job in found["jobs"]] == [third, first, second]
    assert found["unknown"] == ["f2B7xYz", "no id"]


def test_a_tag_means_the_callers_own_jobs_in_one_instance(rig, many):
    owner = submit(rig, ADA, {"nested": True})
    own = submit_copies(rig, ADA, 3, tag=["sweep"])
    inside = submit(rig, ADA, tag=["sweep"], instance=owner)
    others = submit(rig, BOB, tag=["sweep"])

    def ids(*selection):
        return [job["id"] for job in rig.run(whole(many.status(ADA, *selection)))["jobs"]]

    assert ids(SWEEP) == own
    assert ids(SWEEP, owner) == [inside]
    assert ids(SWEEP._replace(user=EVERYONE)) == [*own, others]
    with pytest.raises(NotFoundError, match="no job of ada in this instance has the tag 'swep'"):
        ids(Selection({}, "swep"))


def test_a_status_has_the_warnings_of_those_jobs_that_have_any_if_they_are_the_callers(rig, many):
    warned = submit(rig, ADA, {"shell_options": {"signal": {"timeleft": 60}}})
    asked = Selection.of_ids([warned, submit(rig, ADA)])
    warnings = rig.run(rig.runtime.services.jobs.get(ADA, warned))["warnings"]

    def seen_by(caller):
        return [job.get("warnings") for job in rig.run(whole(many.status(caller, asked)))["jobs"]]

    assert warnings and seen_by(ADA) == seen_by(ADMIN) == [warnings, None]
    assert seen_by(BOB) == [None, None]


def test_a_wait_for_a_tag_takes_in_the_jobs_that_get_it_meanwhile(rig, many):
    first, second = submit_copies(rig, ADA, 2, tag=["sweep"])
    for_any = rig.time.start(whole(many.wait(ADA, SWEEP, for_all=False)))
    for_all = rig.time.start(whole(many.wait(ADA, SWEEP)))
    late = submit(rig, ADA, tag=["sweep"])

    end(rig, first)
    rig.time.advance(1)
    assert for_any.result()["done"]
    end(rig, second)
    assert not rig.run(whole(many.wait(ADA, SWEEP, seconds=30)))["done"]
    assert not for_all.done()
    end(rig, late, exit_code=1)

    waited = rig.run(for_all)
    assert (waited["done"], [job["exit_code"] for job in waited["jobs"]]) == (True, [0, 0, 1])


def test_nothing_is_canceled_if_one_job_is_another_users(rig, many):
    own, others = submit(rig, ADA, urgency=0), submit(rig, BOB, urgency=0, tag=["sweep"])

    with pytest.raises(ForbiddenError) as refused:
        rig.run(many.cancel(ADA, Selection.of_ids([own, others])))
    with pytest.raises(ForbiddenError, match="only an admin"):
        rig.run(many.cancel(ADA, SWEEP._replace(user="bob")))

    assert refused.value.jobs == [others]
    assert rig.states(*map(jobid.decode, (own, others))) == ["SCHED", "SCHED"]
    assert rig.run(whole(many.cancel(ADMIN, SWEEP._replace(user="bob"))))["canceled"] == 1


def test_no_job_starts_or_fails_because_another_was_canceled_first(rig, many, one_a_turn):
    running, waiting = submit_copies(rig, ADA, 2, WHOLE_NODE, tag=["sweep"])
    submit(rig, ADA, {"dependencies": [f"afterok:{waiting}"]}, tag=["sweep"])

    canceled = rig.run(whole(many.cancel(ADA, SWEEP)))

    assert canceled["canceled"] == 3
    assert [job["result"] for job in canceled["jobs"]] == [None, "CANCELED", "CANCELED"]
    assert rig.nodes.jobs("launch") == rig.nodes.jobs("stop") == [jobid.decode(running)]


def urgencies(rig, *ids):
    return [rig.run(rig.runtime.services.jobs.get(ADA, id))["urgency"] for id in ids]


def test_each_job_named_by_its_id_is_changed_or_refused_by_itself(rig, many):
    running, *waiting = submit_copies(rig, ADA, 4, WHOLE_NODE, urgency=9)
    asked = Selection.of_ids([running, *waiting, "none"])

    held = rig.run(whole(many.hold(ADA, asked)))

    assert (held["held"], held["unknown"], urgencies(rig, *waiting)) == (3, ["none"], [0] * 3)
    assert ["refusal" in job for job in held["jobs"]] == [True, False, False, False]
    released = rig.run(whole(many.release(ADA, asked)))
    assert released["jobs"][0]["refusal"] == f"job {running} is not held"
    assert (released["released"], urgencies(rig, *waiting)) == (3, [9] * 3)


def test_a_tag_passes_over_jobs_that_do_not_wait_but_not_over_a_lack_of_rights(rig, many):
    _, waiting = submit_copies(rig, ADA, 2, WHOLE_NODE, tag=["sweep"])

    refused = rig.run(whole(many.update(ADA, SWEEP, urgency=20)))
    updated = rig.run(whole(many.update(ADMIN, SWEEP._replace(user="ada"), urgency=20)))

    assert [job.get("refusal", "")[:13] for job in refused["jobs"]] == ["", "only an admin"]
    assert (refused["updated"], updated["updated"], urgencies(rig, waiting)) == (0, 1, [20])


def test_nothing_is_held_if_one_job_is_another_users(rig, many):
    _, own = submit_copies(rig, ADA, 2, WHOLE_NODE)

    with pytest.raises(ForbiddenError, match="nothing was held"):
        rig.run(many.hold(ADA, Selection.of_ids([own, submit(rig, BOB)])))

    assert urgencies(rig, own) == [16]


def test_no_job_starts_because_another_was_held_sooner_or_released_later(rig, many, one_a_turn):
    running = submit(rig, ADA, {"cores": 39})
    submit(rig, ADA, WHOLE_NODE, tag=["sweep"], urgency=8)
    small = submit_copies(rig, ADA, 3, tag=["sweep"], urgency=8)
    urgent = submit(rig, ADA, WHOLE_NODE, tag=["sweep"], urgency=9)
    rig.run(many.hold(ADA, Selection.of_ids(small)))

    assert rig.run(whole(many.hold(ADA, SWEEP)))["held"] == 5
    end(rig, running)
    assert rig.run(whole(many.release(ADA, SWEEP)))["released"] == 5

    assert rig.nodes.jobs("launch") == [jobid.decode(running), jobid.decode(urgent)]


@pytest.mark.parametrize("change", ["cancel", "hold", "update"])
def test_no_job_starts_because_the_one_in_its_way_went_first(rig, many, one_a_turn, change):
    running = submit(rig, ADA, {"cores": 39, "duration": 60})
    wide = partial(submit, rig, ADA, WHOLE_NODE, urgency=9)
    older, small = wide(), submit(rig, ADA, urgency=8)
    if change == "update":
        rig.run(whole(many.update(ADA, Selection.of_ids([older, small]), urgency=4)))
    else:
        asked = Selection.of_ids([small, wide()])
        rig.run(many.cancel(ADA, Selection.of_ids([older])))
        rig.run(whole(getattr(many, change)(ADA, asked)))

    assert rig.nodes.jobs("launch") == [jobid.decode(running)]
