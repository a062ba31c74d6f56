"""An agent on this machine's real cores, and on the GPUs of a stand-in driver."""

import os
import pwd
from dataclasses import replace

import pytest

from skerry.jobspec import idset
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import protocol
from tests import needs
from tests.callers import ADA, bearer
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import MIB, FakeDriver, FakeProcess, gpu, mig_slice
from tests.scheduler.fleet.rig import across, fleet_in, start_sleepers
from tests.scheduler.node.gpu.node import ELSEWHERE
from tests.shapes import PRINT_GPUS, REPORT, SLEEP, shell

pytestmark = pytest.mark.slow

GPUS = [gpu(0), gpu(1)]
NAME = "worker"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    driver = FakeDriver(tmp_path_factory.mktemp("driver"))
    driver.set(GPUS)
    return driver


@pytest.fixture(scope="module")
def agent(tmp_path_factory, driver):
    with fleet_in(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.daemon.env.pop("CUDA_VISIBLE_DEVICES", None)
        # The stand-in GPUs have no device files to contain jobs to.
        (agent,) = fleet.join([NAME], "--containment", "off", env=driver.environ)
        yield agent


def gpu_states(agent):
    return [each["state"] for each in agent.node()["gpus"]]


def test_a_task_is_pinned_by_its_agent_and_the_listing_says_what_each_node_enforces(agent):
    daemon = agent.daemon
    job = daemon.wait(daemon.submit({"command": REPORT, "gpus": 2}))
    (place,) = job["placement"]
    assert daemon.stdout(job).split() == [*map(str, idset.decode(place["cpus"])), "0,1"]
    listing = daemon.resources()
    assert not listing["rehearsal"] and not listing["enforcement"]["cpus"]["enforced"]
    assert agent.node()["enforcement"]["cpus"]["how"] == "containment is off"
    assert any(f"{NAME} are on one machine and offer" in each for each in listing["warnings"])


def test_a_job_runs_as_its_user_and_cannot_empty_anothers_file(agent):
    needs.root()
    daemon, headers = agent.daemon, bearer(agent.daemon, ADA)
    whoami = shell("id -un; test -w ${SKERRY_URL#unix:}", gpus=1, cwd="/")
    job = daemon.wait(daemon.http.post("/v1/jobs", json=whoami, headers=headers).json())
    assert (job["result"], daemon.stdout(job)) == ("COMPLETED", f"{ADA}\n")

    roots = daemon.runtime / "roots"
    roots.write_text("precious")
    hosts = [node["name"] for node in daemon.resources()["nodes"]]
    output = {"output": {"stdout": {"type": "file", "path": str(roots)}}}
    wide = across(hosts, "true", shell=output, cwd="/")
    job = daemon.wait(daemon.http.post("/v1/jobs", json=wide, headers=headers).json())
    assert "Permission denied" in job["reason"]["message"]
    assert roots.read_text() == "precious"


def test_a_uid_that_is_someone_else_on_the_node_is_refused():
    needs.root()
    with pytest.raises(SkerryError, match=f"is carol on the daemon's node, but {ADA} on this"):
        protocol.User(pwd.getpwnam(ADA).pw_uid, "carol").local_uid()


def test_usage_and_processes_are_measured_on_the_agent(agent, driver):
    daemon = agent.daemon
    driver.set([replace(GPUS[0], utilisation=70), GPUS[1]])
    job = daemon.submit({"command": SLEEP, "gpus": 1})

    def live():
        return daemon.get(f"/v1/jobs/{job['id']}/processes").json()

    (process,) = eventually(lambda: [p for p in live()["processes"] if p["command"] == "sleep"])
    using = [FakeProcess(process["pid"], 300 * MIB)]
    driver.set([replace(GPUS[0], utilisation=70, processes=using), GPUS[1]])
    assert live()["processes"][0]["gpus"] == [{"id": 0, "uuid": GPUS[0].uuid, "memory": 300 * MIB}]
    daemon.cancel(job)
    usage = daemon.wait(job)["usage"]
    driver.set(GPUS)
    assert (usage["gpu_utilisation"], usage["peak_gpu_memory"]) == (70, 300 * MIB)


def test_an_agent_kills_a_job_that_is_over_its_share(agent, driver):
    daemon = agent.daemon
    job = daemon.submit(shell("echo $$; exec sleep 600", gpu_memory="1GB"))
    greedy = FakeProcess(int(eventually(lambda: daemon.stdout(job))), 2048 * MIB)

    driver.set([gpu(0, processes=[greedy]), GPUS[1]])

    assert daemon.wait(job)["reason"]["code"] == "gpu_oom"
    driver.set(GPUS)
    eventually(lambda: gpu_states(agent) == ["free", "free"])


def test_a_restarted_agent_does_not_take_its_jobs_process_for_a_strangers(agent, driver):
    job, _ = start_sleepers(agent.daemon, [NAME], gpus=1)
    driver.set([replace(GPUS[0], processes=[FakeProcess(ELSEWHERE, 300 * MIB)]), GPUS[1]])
    agent.stop()
    agent.until("down")
    agent.start().until("up")
    assert gpu_states(agent) == ["allocated", "free"]
    driver.set(GPUS)
    agent.daemon.cancel(job)
    agent.daemon.wait(job)


def test_a_failed_gpu_is_drained_until_an_undrain_and_a_busy_one_withheld(agent, driver):
    daemon = agent.daemon
    driver.set([GPUS[0], replace(GPUS[1], processes=[FakeProcess(os.getpid(), 900 * MIB)])])
    driver.xid(0, 48)
    eventually(lambda: gpu_states(agent) == ["drained", "busy"])
    waiting = daemon.submit(shell(PRINT_GPUS, gpus=2))
    assert "Xid 48" in waiting["reason"]["message"]
    driver.set(GPUS)
    daemon.http.post(f"/v1/nodes/{NAME}/undrain").raise_for_status()
    assert daemon.wait(waiting)["result"] == "COMPLETED"


def test_a_repartition_reaches_the_daemon_by_itself_or_by_a_rescan(agent, driver):
    daemon, piece = agent.daemon, mig_slice("1g.10gb", 7)
    driver.set([GPUS[0], gpu(1, slices=[piece])])
    eventually(lambda: agent.node()["mig"])
    assert daemon.run(shell(PRINT_GPUS, mig="1g.10gb")) == f"{piece.uuid}\n"
    driver.set(GPUS)
    assert daemon.http.post(f"/v1/nodes/{NAME}/rescan").json()["mig"] == []
