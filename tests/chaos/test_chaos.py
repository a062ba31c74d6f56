"""Short runs, and proof that each check can fail."""

from copy import deepcopy

import pytest

from tests.chaos.blows import KINDS
from tests.chaos.checks import faults
from tests.chaos.run import SETUPS, run

pytestmark = pytest.mark.slow

# What these two may cost turns on timing that a loaded machine blurs. The long run deals them, and
# tests/scheduler/daemon/test_lost_state.py holds each case.
DEALT = [kind for kind in KINDS if kind not in ("clean-state", "clean-shepherds")]
BLOWS = len(DEALT)


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    return run(tmp_path_factory.mktemp("chaos"), "rehearsal", BLOWS, 1, DEALT)


@pytest.mark.parametrize("setup", SETUPS)
def test_every_promise_holds_through_random_blows(request, tmp_path, setup):
    if setup == "rehearsal":
        evidence = request.getfixturevalue("rehearsed")
    else:
        evidence = run(tmp_path, setup, BLOWS, 1, DEALT)
    assert faults(evidence) == []
    assert len(evidence.blows) == BLOWS
    assert len([job for job in evidence.jobs if job["exit_code"] == 0]) > len(evidence.machines)
    assert evidence.moved("sent")


def finished(evidence):
    """The jobs whose tasks all ran to their end, at the first attempt."""
    sent = evidence.moved("sent")
    ran = (job for job in evidence.jobs if job["attempt"] == 1 and job["id"] not in sent)
    return [job for job in ran if (job["reason"] or {}).get("code") in (None, "exit", "signal")]


def first_line(evidence, kind, job):
    return next(line for line in evidence.trace if (line.kind, line.job) == (kind, job["id"]))


def beat(evidence, job, **changes):
    evidence.trace.append(first_line(evidence, "begin", job)._replace(kind="beat", **changes))


def fail_as(code, job):
    reason = {"code": code, "node": job["placement"][0]["node"]}
    for each in job, job["attempts"][0]:
        each.update(result="FAILED", exit_code=None, reason=reason)


def lose_a_job(evidence, job, _):
    evidence.jobs.remove(job)


def duplicate_a_submission(evidence, job, _):
    evidence.jobs.append(job | {"id": "fTwin"})


def forget_a_key(evidence, first, last):
    evidence.replays.append(([first["id"]], [last["id"]]))


def shuffle_the_list(evidence, *_):
    evidence.jobs.reverse()


def jump_the_queue(evidence, first, last):
    evidence.acknowledged[last["id"]] = evidence.acknowledged[first["id"]]
    evidence.grants.insert(0, (last["id"], 0))


def pass_one_that_is_back(evidence, first, last):
    evidence.acknowledged[last["id"]] = evidence.acknowledged[first["id"]]
    evidence.moves += ["back", first["id"]], ["sent", last["id"]]


def grant_twice(evidence, job, _):
    evidence.grants.append((job["id"], 0))


def begin_twice(evidence, job, _):
    evidence.trace.append(first_line(evidence, "begin", job))


def overlap_a_retry(evidence, job, _):
    beat(evidence, job, attempt=2)
    beat(evidence, job)


def retry_without_cause(_, job, __):
    job["attempts"].append(job["attempts"][0] | {"attempt": 2})


def change_an_exit_code(_, job, __):
    job["exit_code"] += 1


def complete_without_running(evidence, job, _):
    evidence.trace.remove(first_line(evidence, "exit", job))


def lose_with_no_shepherd_killed(evidence, job, _):
    evidence.blows = [blow._replace(kind="kill") for blow in evidence.blows]
    fail_as("lost", job)


def lose_all_that_were_sent_ahead(evidence, *_):
    evidence.blows = [blow._replace(kind="kill-shepherds") for blow in evidence.blows]
    jobs = [job for job in finished(evidence) if len(job["placement"]) == 1]
    evidence.moves = [["sent", job["id"]] for job in jobs]
    sent = evidence.moved("sent")
    evidence.trace = [line for line in evidence.trace if line.job not in sent]
    for job in jobs:
        fail_as("lost", job)
        evidence.steps[job["id"]] = {0: 0}


def blame_an_agent_for_a_stalled_daemon(evidence, _, job):
    evidence.blows = [blow._replace(kind="freeze", machine="head") for blow in evidence.blows]
    fail_as("node_lost", job)


def charge_a_full_disk_to_a_job(evidence, job, _):
    evidence.blows = [blow._replace(kind="fill-tmp") for blow in evidence.blows]
    evidence.trace = [line for line in evidence.trace if line.job != job["id"]]
    fail_as("exec", job)


def ignore_a_cancel(evidence, job, _):
    evidence.cancels[job["id"]] = "CLEANUP"


def add_time_twice(evidence, job, _):
    job["duration"] += evidence.in_doubt[job["id"]] + 0.25


def never_end(_, job, __):
    job["state"] = "SCHED"


def see_other_gpus(evidence, job, _):
    first_line(evidence, "begin", job).details[-1] = "9"


def run_unpinned(evidence, *_):
    for node in evidence.resources["nodes"]:
        node["rehearsal"] = False


def outlive_a_core(evidence, first, last, cores="99", gpus=()):
    for job in first, last:
        job["attempts"][0]["placement"].append({"node": "b", "cores": cores, "gpus": gpus})
    for job in first, last, first:
        beat(evidence, job, node="b")


def share_a_gpu(evidence, first, last):
    outlive_a_core(evidence, first, last, "", [{"id": 9}])


def repeat_output(_, job, __):
    job["stdout"] += "<1 0 0>\n" * 2


def go_down_without_a_word(evidence, *_):
    evidence.outages.append(("b", None))


def stay_down(evidence, *_):
    evidence.resources["nodes"][0]["state"] = "down"


def give_up(evidence, *_):
    evidence.exits["b"].append((0, True, "No space left on device"))


def crash(evidence, *_):
    evidence.logs["b"] += "Traceback (most recent call last):\n  File 'x'\nKeyError: 1\n"


def leave_a_process(evidence, *_):
    evidence.left.append("process 1234")


def leak_a_gpu(evidence, *_):
    evidence.resources["totals"]["gpus"]["free"] -= 1


FAULTS = {
    lose_a_job: "was acknowledged, and is gone",
    duplicate_a_submission: "was never acknowledged",
    forget_a_key: "one Idempotency-Key gave",
    shuffle_the_list: "not listed in the order",
    jump_the_queue: "overtook",
    pass_one_that_is_back: "waited in the queue for the same",
    grant_twice: "granted resources 2 times",
    begin_twice: "began 2 times",
    overlap_a_retry: "beside a later one",
    retry_without_cause: "run again without cause",
    change_an_exit_code: "did not end as its last attempt did",
    complete_without_running: "and exited with",
    lose_with_no_shepherd_killed: "({'code': 'lost'",
    lose_all_that_were_sent_ahead: "were lost at once",
    blame_an_agent_for_a_stalled_daemon: "({'code': 'node_lost'",
    charge_a_full_disk_to_a_job: "({'code': 'exec'",
    ignore_a_cancel: "was canceled in CLEANUP",
    add_time_twice: "has a time limit of",
    never_end: "never ended",
    see_other_gpus: "saw GPUs 9",
    run_unpinned: "ran on CPUs",
    outlive_a_core: "began on core 99 of b",
    share_a_gpu: "began on GPU 9 of b",
    repeat_output: "has the lines",
    go_down_without_a_word: "did not say why",
    stay_down: "is still down",
    give_up: "exited by itself",
    crash: "KeyError: 1",
    leave_a_process: "process 1234 is left",
    leak_a_gpu: "gpus are free",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_found(rehearsed, plant):
    evidence = deepcopy(rehearsed)
    first, *_, last = finished(evidence)
    plant(evidence, first, last)
    assert any(FAULTS[plant] in fault for fault in faults(evidence))
