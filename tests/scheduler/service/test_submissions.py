"""Submitting jobs and trying submissions, with no HTTP."""

import asyncio
import hashlib

import pytest

from skerry.jobspec.errors import JobspecError
from skerry.scheduler.model.submission import KeyReusedError, QueueFullError, UnsatisfiableError
from skerry.scheduler.queue.rules import read_rules
from skerry.scheduler.service.errors import ForbiddenError
from skerry.scheduler.service.queries import SubmitOptions
from skerry.scheduler.service.submissions import Bulk
from tests.scheduler.service.users import (
    ADA,
    ADMIN,
    BOB,
    WHOLE_NODE,
    jobspec,
    submit,
    submit_copies,
)


def listed(*asked, **how):
    return Bulk([jobspec(**each) for each in asked], pointer="/jobspecs/{}", **how)


def submit_bulk(rig, bulk):
    return rig.run(rig.runtime.services.submissions.submit_bulk(ADA, bulk, SubmitOptions()))


def fit(rig, bulk):
    return rig.run(rig.runtime.services.submissions.fit(ADA, bulk, SubmitOptions()))


def test_only_an_admin_submits_above_the_default_urgency_except_into_ones_own_instance(in_process):
    rig = in_process()
    owner = submit(rig, ADA, {"nested": True, "cores": 2})

    with pytest.raises(ForbiddenError, match="raise urgency above 16"):
        submit(rig, ADA, urgency=17)
    with pytest.raises(ForbiddenError, match="belongs to ada"):
        submit(rig, BOB, instance=owner)
    assert submit(rig, ADMIN, urgency=31)
    assert submit(rig, ADA, urgency=31, instance=owner)


def test_a_key_makes_one_job_for_each_user_also_at_once_and_across_a_restart(in_process):
    rig, options, retry = in_process(), SubmitOptions(), ("once", b"same")
    submissions = rig.runtime.services.submissions

    async def twice():
        both = (submissions.submit(ADA, jobspec(), options, retry) for _ in "12")
        return await asyncio.gather(*both)

    first, second = rig.run(twice())
    rig.restart()

    assert first["id"] == second["id"] == submit(rig, ADA, retry=retry)
    assert submit(rig, BOB, retry=retry) != first["id"]
    for change in {"retry": ("once", b"other")}, {"urgency": 3}, {"tag": ["a"]}:
        with pytest.raises(KeyReusedError):
            submit(rig, ADA, **{"retry": retry} | change)
    with pytest.raises(KeyReusedError):
        submit_copies(rig, ADA, 1, retry=retry)


def test_a_requests_digest_is_the_one_that_earlier_releases_stored(in_process):
    rig = in_process()

    submit_copies(rig, ADA, 2, retry=("once", b"{}"), tag=["a", "a"])

    digest, _ = rig.store.reader.earlier_submission("ada", "once")
    assert digest == hashlib.sha256(b"('/v1/jobs/bulk', 16, ['a']){}").digest()


def test_a_bulk_is_refused_whole_and_the_job_at_fault_is_named(in_process):
    rig = in_process(max_jobs=3)

    with pytest.raises(UnsatisfiableError, match="the job at /jobspecs/1 can never") as refused:
        submit_bulk(rig, listed({}, {"cores": 41}))
    assert (refused.value.index, refused.value.reason["code"]) == (1, "unsatisfiable")
    with pytest.raises(UnsatisfiableError, match="the group can never"):
        submit_bulk(rig, listed(WHOLE_NODE, {}, together="anywhere"))
    for attempt in submit_bulk, fit:
        with pytest.raises(JobspecError) as invalid:
            attempt(rig, listed({}, {"retries": 1}, together="anywhere"))
        assert invalid.value.faults[0].pointer == "/jobspecs/1/attributes/system/retries"
    with pytest.raises(QueueFullError):
        submit_copies(rig, ADA, 4)
    assert rig.store.reader.last_job_id() == 0


@pytest.mark.parametrize(("defaults", "warnings"), [({}, 1), ({"duration": "1h"}, 0)])
def test_a_warning_comes_once_and_not_if_the_queue_makes_it_untrue(in_process, defaults, warnings):
    rig = in_process(rules=read_rules({"queues": {"all": {"default": True, "defaults": defaults}}}))
    warned = {"shell_options": {"signal": {"timeleft": 60}}}

    assert len(submit_bulk(rig, listed(warned, warned))["warnings"]) == warnings


def test_a_trial_says_what_a_submission_then_does_and_stores_nothing(in_process):
    rig = in_process()
    running = submit(rig, BOB, {"cores": 30})
    bulk = listed({"cores": 8}, {"cores": 8}, {"dependencies": [f"afterok:{running}"]})
    last_job = rig.store.reader.last_job_id()

    tried = fit(rig, bulk)

    assert rig.store.reader.last_job_id() == last_job
    assert [each["status"] for each in tried["results"]] == ["fits", "busy", "busy"]
    for id, trial in zip(submit_bulk(rig, bulk)["ids"], tried["results"], strict=True):
        job = rig.run(rig.runtime.services.jobs.get(ADA, id))
        assert job["placement"] == (trial["placement"] or [])
        assert (job["reason"] or {}).get("code") == (trial["reason"] or {}).get("code")
