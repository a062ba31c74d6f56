"""Short runs, and proof that each check can fail."""

from copy import deepcopy

import pytest

from tests.chaos.checks import faults
from tests.chaos.run import SETUPS, run

KILLS = 8


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    return run(tmp_path_factory.mktemp("chaos"), "rehearsal", KILLS, seed=1)


@pytest.mark.parametrize("setup", SETUPS)
def test_every_promise_holds_through_random_kills(request, tmp_path, setup):
    if setup == "rehearsal":
        evidence = request.getfixturevalue("rehearsed")
    else:
        evidence = run(tmp_path, setup, KILLS, seed=len(setup))
    assert faults(evidence) == []
    assert evidence.shepherd_kills and len(finished(evidence)) >= 2


def finished(evidence):
    """The jobs whose tasks all ran to their end."""
    reasons = None, "exit", "signal"
    return [job for job in evidence.jobs if (job["reason"] or {}).get("code") in reasons]


def first_line(evidence, kind, job):
    return next(line for line in evidence.trace if line[:2] == [kind, job["id"]])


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
    evidence.grants[last["id"]] = [evidence.grants[first["id"]][0] - 1]


def begin_twice(evidence, job, _):
    evidence.trace.append(first_line(evidence, "begin", job))


def change_an_exit_code(_, job, __):
    job["exit_code"] += 1


def complete_without_running(evidence, job, _):
    evidence.trace.remove(first_line(evidence, "exit", job))


def lose_with_no_shepherd_killed(evidence, job, _):
    evidence.shepherd_kills.clear()
    job.update(result="FAILED", exit_code=None, reason={"code": "lost"})


def ignore_a_cancel(evidence, job, _):
    evidence.cancels[job["id"]] = "CLEANUP"


def see_other_gpus(evidence, job, _):
    first_line(evidence, "begin", job)[-1] = "9"


def run_unpinned(evidence, *_):
    evidence.resources["rehearsal"] = False


def outlive_a_core(evidence, first, last):
    last["placement"] = first["placement"]
    evidence.trace += [["beat", last["id"], "0"], ["beat", first["id"], "0"]]


def share_a_gpu(evidence, first, last):
    for job in first, last:
        job["placement"] = [{"node": "node9", "cores": "", "gpus": [{"id": 0}]}]
    evidence.trace += [["beat", last["id"], "0"], ["beat", first["id"], "0"]]


def leave_a_process(evidence, *_):
    evidence.processes_left.append(1234)


def leak_a_gpu(evidence, *_):
    evidence.resources["totals"]["gpus"]["free"] -= 1


@pytest.mark.parametrize(
    ("doctor", "words"),
    [
        (lose_a_job, "was acknowledged, and is gone"),
        (duplicate_a_submission, "was never acknowledged"),
        (forget_a_key, "one Idempotency-Key gave"),
        (shuffle_the_list, "not listed in the order"),
        (jump_the_queue, "overtook"),
        (begin_twice, "began 2 times"),
        (change_an_exit_code, "but its tasks exited with"),
        (complete_without_running, "but its tasks exited with"),
        (lose_with_no_shepherd_killed, "'lost'"),
        (ignore_a_cancel, "but its tasks exited with"),
        (see_other_gpus, "saw GPUs 9"),
        (run_unpinned, "ran on CPUs"),
        (outlive_a_core, "began on core"),
        (share_a_gpu, "began on GPU 0 of node9"),
        (leave_a_process, "processes are left"),
        (leak_a_gpu, "only 7 of 8 gpus are free"),
    ],
)
def test_doctored_evidence_fails(rehearsed, doctor, words):
    evidence = deepcopy(rehearsed)
    first, *_, last = finished(evidence)
    doctor(evidence, first, last)
    assert any(words in fault for fault in faults(evidence))
