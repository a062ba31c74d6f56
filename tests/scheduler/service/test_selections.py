"""Many jobs at once, with no HTTP, on a clock that the test drives."""

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.service import limits, selections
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


def test_no_job_starts_or_fails_because_another_was_canceled_first(rig, many, monkeypatch):
    monkeypatch.setattr(limits, "CANCELS_A_COMMIT", 1)
    running, waiting = submit_copies(rig, ADA, 2, WHOLE_NODE, tag=["sweep"])
    submit(rig, ADA, {"dependencies": [f"afterok:{waiting}"]}, tag=["sweep"])

    canceled = rig.run(whole(many.cancel(ADA, SWEEP)))

    assert canceled["canceled"] == 3
    assert [job["result"] for job in canceled["jobs"]] == [None, "CANCELED", "CANCELED"]
    assert rig.nodes.jobs("launch") == rig.nodes.jobs("stop") == [jobid.decode(running)]
