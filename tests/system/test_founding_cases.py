"""The days that Skerry exists for, on recordings of the machines where they happened."""

from tests.daemon import GPU_NODE, eventually
from tests.needs import shared
from tests.shapes import CREATESIM, DDCMD, PRINT_GPUS, shell


def rehearse(serve, name):
    return serve("--topology", shared(f"topologies/{name}"))


def test_both_jobs_share_a_node_of_44_cores(serve):
    daemon = rehearse(serve, "sierra_power9_4v100_44cores_gpu_numa.v1.xml")
    assert daemon.http.post("/v1/fit", json={"jobspecs": [CREATESIM, DDCMD]}).json()["fits"]

    createsim, ddcmd = daemon.submit(CREATESIM), daemon.submit(DDCMD)

    assert eventually(lambda: daemon.stdout(ddcmd)) == "0,1,2,3\n"
    assert [daemon.job(job)["state"] for job in (createsim, ddcmd)] == ["RUN", "RUN"]
    assert "): a rehearsal, so not pinned\n" in daemon.cli("show", ddcmd["id"]).stdout
    assert daemon.resources()["totals"]["cores"] == {"total": 44, "free": 0, "excluded": 0}


def test_fit_says_beforehand_that_isolation_leaves_too_few_cores(serve):
    daemon = rehearse(serve, "lassen_power9_4v100_isolated.v1.xml")

    answer = daemon.http.post("/v1/fit", json={"jobspecs": [CREATESIM, DDCMD]}).json()

    assert answer["fits"] is False
    first, second = answer["results"]
    assert (first["status"], second["status"]) == ("fits", "busy")
    assert (second["reason"]["requested"], second["reason"]["available"]) == (20, 16)
    assert "0-7,88-95" in second["reason"]["message"]
    assert daemon.jobs() == []


def test_the_waiting_job_says_who_holds_the_cores_and_which_cpus_are_missing(serve):
    daemon = rehearse(serve, "lassen_power9_4v100_isolated.v1.xml")

    createsim, ddcmd = daemon.submit(CREATESIM), daemon.submit(DDCMD)

    reason = ddcmd["reason"]
    assert (ddcmd["state"], reason["code"], reason["resource"]) == (
        "SCHED",
        "resources_busy",
        "core",
    )
    assert (reason["requested"], reason["available"]) == (20, 16)
    assert f"24 are held by {createsim['id']}" in reason["message"]
    assert "CPUs 0-7,88-95 are excluded (outside the cpuset, or offline)" in reason["message"]
    assert "44" not in reason["message"].replace(createsim["id"], "")

    daemon.cancel(createsim)
    assert eventually(lambda: daemon.stdout(ddcmd)) == "0,1,2,3\n"


def test_the_waiting_job_counts_the_cores_that_the_cpuset_excludes(serve):
    daemon = rehearse(serve, "sierra_power9_4v100_4cores_disallowed_DERIVED.v2.xml")
    daemon.submit(CREATESIM)

    message = daemon.submit(DDCMD)["reason"]["message"]

    assert "4 of its 44 cores are excluded by the cpuset" in message
    assert daemon.resources()["totals"]["cores"] == {"total": 40, "free": 16, "excluded": 4}


def test_a_gpu_job_is_refused_with_the_gpus_that_discovery_missed(serve):
    daemon = rehearse(serve, "butte_power9_4v100_pci_only.v1.xml")

    response = daemon.http.post("/v1/jobs", json=DDCMD)

    assert response.status_code == 422
    reason = response.json()["reason"]
    assert (reason["resource"], reason["requested"], reason["available"]) == ("gpu", 4, 0)
    assert "4 GPUs are on the PCI bus but were not discovered" in reason["message"]
    assert "driver" in reason["message"]
    assert daemon.jobs() == []


def test_a_job_that_asks_for_no_gpu_sees_none_whatever_it_inherits(serve):
    daemon = serve("--topology", GPU_NODE)

    assert daemon.run(shell(PRINT_GPUS, gpus=4)) == "0,1,2,3\n"
    assert daemon.run(shell(PRINT_GPUS, environment={"CUDA_VISIBLE_DEVICES": "0,1"})) == "-1\n"
