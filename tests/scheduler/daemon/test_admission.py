"""What a submission is checked for, however many different jobspecs it has."""

import asyncio
import random

import pytest

from skerry.jobspec import parse
from skerry.scheduler.daemon import references
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.search import tally
from skerry.scheduler.model.submission import JobFaultError, UnsatisfiableError
from tests.scheduler.match.build import GB, copies, machine


def submit(rig, *jobspecs):
    return rig.run(rig.daemon.submit(rig.submission(*jobspecs, urgency=0)))


def test_many_amounts_of_memory_take_few_matches_and_the_one_too_large_is_named(in_process):
    rig = in_process()
    matcher = rig.core.scheduler.resources.matcher
    different = [{"gpus": 1, "memory": f"{10**6 + 1000 * n}kB"} for n in range(500)]

    submit(rig, *different)

    assert matcher.compile.cache_info().misses < 10
    with pytest.raises(UnsatisfiableError, match="/jobspecs/500 "):
        submit(rig, *different, {"memory": "1PB"}, {})


def test_a_long_search_for_an_arrangement_lets_other_work_run(in_process):
    rig = in_process(nodes=10)
    slots = [
        {"type": "slot", "label": label, "count": count, "with": [{"type": "core", "count": cores}]}
        for label, count, cores in [("a", 12, 14), ("b", 11, 11), ("c", 12, 9)]
    ]
    tasks = [{"command": ["true"], "slot": "a", "count": {"per_slot": 1}}]
    jobspec = {"version": 999, "resources": slots, "tasks": tasks, "attributes": {"system": {}}}
    submission, marks = rig.submission({})._replace(jobspecs=[parse(jobspec)]), []

    async def watch():
        work = asyncio.create_task(rig.daemon.submit(submission))
        while not work.done():
            marks.append(tally.choices)
            await asyncio.sleep(0)
        await work

    with pytest.raises(UnsatisfiableError):
        rig.run(watch())
    steps = list(map(int.__sub__, [*marks[1:], tally.choices], marks))
    assert sum(steps) > 10_000 and max(steps) < 2000


def test_rounding_memory_up_never_changes_whether_a_request_can_fit():
    chance, matcher = random.Random(1), Matcher(copies(machine(4, 2), 2))
    for _ in range(300):
        tasks = chance.randint(1, 6)
        memory = 16 * GB // chance.randint(1, 3) + chance.choice([-1, 1]) * 9 ** chance.randrange(
            11
        )
        asked = {"tasks": tasks, "memory": f"{memory}B", "gpu_memory": f"{3 * memory}B"}
        if chance.random() < 0.5:
            del asked[chance.choice(["memory", "gpu_memory"])]
        request = parse({"command": ["true"], **asked}).request
        assert matcher.can_ever_fit(request) == (matcher.least(request) is not None), asked


@pytest.mark.parametrize("at_once", [2000, 0])
def test_a_circle_is_found_in_a_submission_of_any_size(in_process, monkeypatch, at_once):
    monkeypatch.setattr(references, "_SORTED_AT_ONCE", at_once)
    rig, after = in_process(), [{"dependencies": [f"afterok:#{n}"]} for n in range(3)]

    assert len(submit(rig, after[1], after[2], {})) == 3
    with pytest.raises(JobFaultError, match="#0 waits for #1 waits for #2 waits for #0"):
        submit(rig, after[1], after[2], after[0])
    with pytest.raises(JobFaultError, match="circle"):
        submit(rig, after[0])


def test_a_repeated_reference_counts_once_and_keeps_the_numbers_of_the_others(in_process):
    rig, repeated = in_process(), ["afterok:#a"] * 4000

    assert len(submit(rig, *[{"name": "a"}] * 100, {"dependencies": repeated})) == 101
    with pytest.raises(JobFaultError) as refusal:
        submit(rig, {"name": "a"}, {"dependencies": [*repeated, "afterok:#b"]})
    assert refusal.value.pointer.endswith("/4000/value")
