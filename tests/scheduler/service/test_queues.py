"""The queues and the report of usage, with no HTTP, on a clock that the test drives."""

import pytest

from skerry.scheduler.queue.rules import read_rules
from skerry.scheduler.service.queries import UsageFilter
from tests.scheduler.service.users import ADA, BOB, WHOLE_NODE, end, submit, submit_copies

RULES = {
    "queues": {"batch": {"default": True, "caps": {"jobs": 5}}, "small": {"limits": {"cores": 2}}},
    "caps": {"bob": {"gpus": 1}},
}


@pytest.fixture
def rig(in_process):
    return in_process(rules=read_rules(RULES))


def test_a_queue_shows_the_rules_that_are_set_and_counts_its_jobs(rig):
    submit_copies(rig, ADA, 3, WHOLE_NODE)

    found = rig.run(rig.runtime.services.queues.queues(BOB))

    fields = "name", "limits", "caps", "running", "waiting"
    assert [[queue[field] for field in fields] for queue in found["queues"]] == [
        ["batch", {}, {"jobs": 5}, 1, 2],
        ["small", {"cores": 2}, {}, 0, 0],
    ]
    assert found["user_caps"] == {"bob": {"gpus": 1}}


def test_usage_counts_what_was_held_within_the_span_and_a_nested_job_only_in_its_instance(rig):
    def hours(instance=None, **span):
        wanted = UsageFilter(instance=instance, **span)
        report = rig.run(rig.runtime.services.queues.usage(BOB, wanted))
        totals = report["usage"]
        return [(t["name"], round(t["core_hours"], 2), round(t["gpu_hours"], 2)) for t in totals]

    began, owner = rig.now, submit(rig, ADA, {"nested": True, "cores": 8})
    submit(rig, ADA, {"cores": 3}, instance=owner)
    short = submit(rig, BOB, {"cores": 2, "gpus": 1, "queue": "small"})
    rig.time.advance(900)
    end(rig, short)
    rig.time.advance(900)

    assert hours() == hours(until=rig.now + 9999) == [("ada", 4, 0), ("bob", 0.5, 0.25)]
    assert hours(by="queue", user="bob") == [("small", 0.5, 0.25)]
    assert hours(since=began + 1350) == [("ada", 1, 0)]
    assert hours(owner) == [("ada", 1.5, 0)]
