"""What a nested instance owns: its job's physical cores, GPUs and time, and nothing else."""

import json
import os

import pytest

from skerry.jobspec import build, idset
from tests.daemon import EXAMPLES, eventually
from tests.shapes import PRINT_GPUS, REPORT, SLEEP, shell
from tests.system.nested.rig import (
    batch,
    gpus_of,
    inside,
    open_instance,
    output,
    output_of,
    running,
)

pytestmark = pytest.mark.slow

ON_NODE0 = {"constraint": {"hostlist": ["node0"]}}
SOCKET_CPUS = set(range(2, 22)), set(range(24, 44))  # GPUs 0-1 are near the first
HOLD_GPU = shell(f"{PRINT_GPUS}; exec sleep 600", gpus=1)


def cpus_of(job):
    return set(idset.decode(job["placement"][0]["cpus"]))


def test_four_simulations_each_get_a_different_gpu_near_their_cores(daemon):
    script = EXAMPLES / "nesting" / "simulations.sh"
    parent = daemon.cli("batch", script).stdout.strip()

    lines = output_of(daemon, parent).splitlines()

    simulations = daemon.jobs(instance=parent)[::-1]
    assert lines == [
        f"simulation {n}: GPU {gpus_of(job)[0]}" for n, job in enumerate(simulations, 1)
    ]
    assert sorted(gpu for job in simulations for gpu in gpus_of(job)) == [0, 1, 2, 3]
    assert set().union(*map(cpus_of, simulations)) == cpus_of(daemon.job(parent))
    for job in simulations:
        assert cpus_of(job) <= SOCKET_CPUS[gpus_of(job)[0] // 2], job["placement"]


def test_a_nested_job_sees_all_its_gpus_or_none_whatever_it_inherits(daemon):
    script = f"skerry run -g4 sh -c '{PRINT_GPUS}'; skerry run sh -c '{PRINT_GPUS}'; {PRINT_GPUS}"
    assert output_of(daemon, batch(daemon, script, "-g4")) == "0,1,2,3\n-1\n0,1,2,3\n"


@pytest.mark.parametrize("depth", [1, 3])
def test_granted_gpus_keep_their_physical_numbers(daemon, depth):
    assert gpus_of(running(daemon, build(SLEEP, gpus=2, **ON_NODE0))) == [0, 1]
    owner = None
    for _ in range(depth):
        owner = open_instance(daemon, owner, cores=2, gpus=2, **ON_NODE0)

    jobs = [running(daemon, HOLD_GPU, owner) for _ in range(2)]

    assert sorted(eventually(lambda job=job: daemon.stdout(job)) for job in jobs) == ["2\n", "3\n"]
    assert cpus_of(jobs[0]) | cpus_of(jobs[1]) == cpus_of(owner)
    assert sorted(job["placement"][0]["cores"] for job in jobs) == ["0", "1"]
    granted = daemon.get("/v1/resources", format="R", **inside(owner)).json()["execution"]
    assert granted["R_lite"] == [{"rank": "0", "children": {"core": "0-1", "gpu": "2-3"}}]


def test_a_job_cannot_exceed_the_grant_and_waits_only_for_its_siblings(daemon):
    owner = open_instance(daemon, cores=4, gpus=1, memory="8GB")

    for too_much in {"cores": 5}, {"gpus": 2}, {"nodes": 2, "tasks": 2}, {"memory": "9GB"}:
        refusal = daemon.http.post("/v1/jobs", params=inside(owner), json=build(SLEEP, **too_much))
        assert (refusal.status_code, "can never run" in refusal.text) == (422, True), too_much
    first = running(daemon, HOLD_GPU, owner)
    second = daemon.submit(shell(PRINT_GPUS, gpus=1), **inside(owner))
    assert (second["state"], first["id"] in second["reason"]["message"]) == ("SCHED", True)
    daemon.cancel(first)
    assert output_of(daemon, second) == f"{gpus_of(owner)[0]}\n"


def test_a_time_limit_is_cut_to_the_instances_end(daemon):
    owner = open_instance(daemon, cores=3, duration=600)

    endless, long, short = (running(daemon, build(SLEEP, duration=t), owner) for t in (0, 900, 60))

    ends = pytest.approx(owner["expiration"], abs=1)
    assert (endless["expiration"], long["expiration"]) == (ends, ends)
    assert short["expiration"] == pytest.approx(short["t_run"] + 60, abs=1)


def test_no_job_outlasts_an_instance_that_times_out(daemon):
    for seconds in 0.5, 4, 30:  # A busy machine may be too slow to get a job in.
        owner = open_instance(daemon, duration=seconds)
        if (
            reply := daemon.http.post("/v1/jobs", params=inside(owner), json=build(SLEEP))
        ).is_success:
            break

    ended = daemon.wait(owner)

    job = daemon.job(reply.json())
    assert (ended["result"], job["result"] in ("TIMEOUT", "CANCELED")) == ("TIMEOUT", True)
    assert job["t_inactive"] <= ended["t_inactive"]


def test_an_instance_over_several_nodes_counts_its_ranks_from_zero(daemon):
    running(daemon, build(SLEEP, nodes=1, **ON_NODE0))
    script = "echo once; skerry run -N2 -n2 -g1 -l sh -c 'echo $SKERRY_NODE' | sort"
    parent = batch(daemon, script, "-N2", "-n2", "-g1")

    assert output_of(daemon, parent) == "once\n0: node1\n1: node2\n"
    (job,) = daemon.jobs(instance=parent)
    assert [part["rank"] for part in daemon.job(parent)["placement"]] == [1, 2]
    assert [part["rank"] for part in job["placement"]] == [0, 1]
    assert gpus_of(job) == gpus_of(daemon.job(parent))
    granted = daemon.get(f"/v1/jobs/{job['id']}/R").json()["execution"]
    assert granted["nodelist"] == ["node[1-2]"]


def test_slices_and_shares_are_handed_down(serve):
    daemon = serve("--topology", EXAMPLES / "topologies" / "mig-node.json")
    slices = open_instance(daemon, tasks=2, mig="1g.10gb")
    share = open_instance(daemon, cores=3, gpu_memory="20GB")

    def is_refused(owner, **wanted):
        answer = daemon.http.post("/v1/jobs", params=inside(owner), json=shell("true", **wanted))
        return answer.status_code == 422

    holders = [running(daemon, shell(f"{PRINT_GPUS}; sleep 600", mig="any"), slices) for _ in "ab"]
    seen = {eventually(lambda job=job: daemon.stdout(job)).strip() for job in holders}
    assert seen == {piece["uuid"] for piece in slices["placement"][0]["mig"]}
    assert is_refused(slices, mig="3g.40gb") and is_refused(slices, gpus=1)

    uuid = share["placement"][0]["gpus"][0]["uuid"]
    assert output(daemon, shell(PRINT_GPUS, gpu_memory="20GB"), share) == f"{uuid}\n"
    halves = [daemon.submit(build(SLEEP, gpu_memory="10GB"), **inside(share)) for _ in "abc"]
    assert [daemon.job(job)["state"] for job in halves] == ["RUN", "RUN", "SCHED"]
    assert is_refused(share, gpu_memory="21GB")
    # A whole GPU, as this instance sees it, is its owner's share.
    whole = daemon.submit(shell(PRINT_GPUS, gpus=1), **inside(share))
    for job in reversed(halves):
        daemon.cancel(job)
    assert output_of(daemon, whole) == f"{uuid}\n"
    assert daemon.resources()["nodes"][0]["gpus"][0]["state"] == "shared"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores")
def test_on_this_machine_a_nested_job_is_pinned_to_its_parents_cpus(serve):
    daemon = serve()
    other = running(daemon, build(SLEEP))
    owner = open_instance(daemon, open_instance(daemon))

    *cpus, gpus = output(daemon, build(REPORT), owner).split()

    assert (set(map(int, cpus)), gpus) == (cpus_of(owner), "-1")
    assert not cpus_of(owner) & cpus_of(other)
    process = json.loads(daemon.cli("show", "--processes", owner["id"]).stdout)["processes"][0]
    assert os.sched_getaffinity(process["pid"]) == cpus_of(owner)
