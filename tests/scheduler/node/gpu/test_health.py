from pathlib import Path

import pynvml
import pytest

from skerry.scheduler.node.gpu import snapshot
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import CRASH, HANG, gpu
from tests.scheduler.node.gpu.node import LOST, command_of
from tests.shapes import PRINT_GPUS, shell

pytestmark = pytest.mark.slow

GPUS = [gpu(0), gpu(1), gpu(2)]
OPTIONS = ("--ignore-xids", "109")
ENV = {"SKERRY_DISCOVERY_TIMEOUT": "4"}


def probes(daemon):
    children = Path(f"/proc/{daemon.process.pid}/task/{daemon.process.pid}/children").read_text()
    return [pid for pid in children.split() if "gpu.probe" in command_of(pid)]


def test_a_fatal_xid_drains_that_gpu_alone_and_outlasts_a_restart(node):
    job = node.hold(gpus=1)
    assert job["placement"][0]["gpus"][0]["id"] == 0

    node.driver.xid(0, 48)
    node.driver.xid(0, 95)
    reasons = node.await_states("drained", "free", "free")

    assert reasons == ["Xid 48 (a double-bit memory error)", None, None]
    assert node.job(job)["state"] == "RUN"
    assert f"{GPUS[0].uuid} was drained while it ran: Xid 48" in node.end(job)["warnings"][0]
    assert "GPU 0: Xid 48 (a double" in node.get("/v1/resources", format="text").text
    waiting = node.submit(shell(PRINT_GPUS, gpus=3))
    assert waiting["reason"]["code"] == "resources_unavailable"
    assert "Xid 48" in waiting["reason"]["message"]
    assert node.run(shell(PRINT_GPUS, gpus=2)) == "1,2\n"

    (probe,) = probes(node)
    node.restart(kill=True)
    eventually(lambda: not command_of(probe))
    assert node.states() == ["drained", "free", "free"]
    node.order("undrain")
    assert node.wait(waiting)["result"] == "COMPLETED"


def test_application_errors_and_ignored_ones_drain_nothing(node):
    for xid in 13, 31, 43, 45, 94, 63, 109, 137, 106, 70, 145, 162:
        node.driver.xid(0, xid)
    node.driver.xid(2, 9999)

    assert node.await_states("free", "free", "drained")[2] == "Xid 9999"
    assert "reported Xid 31" in node.log


def test_every_error_that_needs_a_reset_is_fatal():
    for xid in 46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158:
        assert snapshot.fault_of_xid(xid, ignored=()).startswith(f"Xid {xid}")


def test_an_nvlink_error_drains_if_the_driver_asks_and_lost_fabric_memory_only_warns(node):
    def warnings():
        return [each for each in node.resources()["warnings"] if "IMEX" in each]

    node.driver.xid(0, 149)
    node.driver.xid(1, 149)
    node.change(1, recovery_action=3)
    node.change(2, recovery_action=5)

    assert "peer-to-peer" in node.await_states("free", "drained", "free")[1]
    assert eventually(warnings)[0].startswith("GPU 2 cannot share memory with other nodes")
    node.change(2, recovery_action=0)
    eventually(lambda: not warnings())
    assert node.states() == ["free", "drained", "free"]


def test_undrain_looks_again_and_keeps_back_what_is_still_broken(node):
    node.change(1, errors=LOST)
    node.change(2, recovery_action=1)
    reasons = node.await_states("free", "drained", "drained")
    assert reasons == [None, "lost by the driver", "the driver asks for a reset"]
    waiting = node.submit(shell(PRINT_GPUS, gpus=2))

    assert [each["state"] for each in node.order("undrain")["gpus"]] == node.states()
    assert node.states() == ["free", "drained", "drained"]
    assert node.job(waiting)["state"] == "SCHED"

    node.change(2, recovery_action=0)
    node.order("undrain")
    node.wait(waiting)
    assert node.stdout(waiting) == "0,2\n"
    assert node.states() == ["free", "drained", "free"]


def test_a_gpu_that_hangs_nvml_blinds_the_watch_to_itself_only(node):
    node.change(1, errors={"MigMode": HANG})
    (warning,) = eventually(node.warnings)
    assert warning.startswith("GPU 1 is not watched: NVML did not answer within 1 s")

    node.change(2, errors=LOST)
    node.await_states("free", "free", "drained")
    assert node.run(shell(PRINT_GPUS, gpus=1)) == "0\n"

    node.change(1, errors={})
    eventually(lambda: not node.warnings())


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (HANG, "did not answer within 4 s"),
        (CRASH, "crashed"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch"),
    ],
)
def test_jobs_run_under_a_sick_driver_and_the_listing_warns(node, status, said):
    node.change(0, errors={"MigMode": CRASH})
    node.set(node.gpus, start_status=status)

    eventually(lambda: [warning for warning in node.warnings() if said in warning])
    job = node.wait(node.submit(shell("true", gpus=3)))

    assert node.warnings()[0].startswith("the GPUs are not watched")
    assert (job["result"], job["usage"]["gpu_utilisation"]) == ("COMPLETED", None)
    assert len(probes(node)) <= 1


def test_an_idle_drained_node_lets_go_of_the_driver(node):
    assert probes(node)
    node.order("drain")
    eventually(lambda: not probes(node))
    node.change(0, errors={"RegisterEvents": pynvml.NVML_ERROR_NO_PERMISSION})

    node.order("undrain")

    assert probes(node)
    assert node.warnings()[0].startswith("GPU 0 is not watched for Xid errors")


def test_nothing_watches_a_machine_without_a_driver(serve, node):
    daemon = serve(env={"LD_LIBRARY_PATH": node.env["LD_LIBRARY_PATH"]})
    daemon.run(shell("true"))
    assert not probes(daemon)
