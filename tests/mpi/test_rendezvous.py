"""PyTorch's variables, the map of tasks to nodes, and what reaches a container."""

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node import rendezvous
from skerry.scheduler.node.plan import Settings, plans_for
from tests.daemon import eventually
from tests.mpi.jobs import jobspec
from tests.node.rig import grant, job, machine, python, task

GATHER = """
import os, socket, time
names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE"
line = " ".join(os.environ[name] for name in names) + "\\n"
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    server = socket.create_server(master)
    others = [server.accept()[0].makefile().read() for _ in range(3)]
    os.write(1, "".join([line, *sorted(others)]).encode())
    time.sleep(600)
while (peer := socket.socket()).connect_ex(master):
    time.sleep(0.01)
peer.sendall(line.encode())
"""


def meeting(ranks_by_node, address="10.0.0.1", cores=1, first_rank=0):
    grants = [grant(cores, rank=first_rank + n) for n in range(len(ranks_by_node))]
    launch = job("true", grants=grants, on=machine(), torch=True)
    hosts = [host._replace(address=f"{address}{n}") for n, host in enumerate(launch.hosts)]
    return rendezvous.meeting_of(launch._replace(hosts=hosts), ranks_by_node)


def test_jobs_that_share_nodes_each_meet_at_their_own_master(rehearsal):
    spec = jobspec(python(GATHER), 4, 2, torch=True, **{"exit-timeout": "none"})
    jobs = [rehearsal.submit(spec) for _ in range(2)]
    for each in jobs:
        lines = eventually(lambda each=each: rehearsal.stdout(each)).splitlines()
        assert lines == ["0 0 2 0 4", "1 1 2 0 4", "2 0 2 1 4", "3 1 2 1 4"]
    for each in jobs:
        rehearsal.cancel(each)
    assert [rehearsal.wait(each)["result"] for each in jobs] == ["CANCELED"] * 2


def test_the_variables_are_set_only_on_request(rehearsal):
    command = ["sh", "-c", "echo $RANK/$WORLD_SIZE/$PMI_RANK"]
    assert rehearsal.cli("run", "-o", "torch", *command).stdout == "0/1/\n"
    assert rehearsal.run(jobspec(command, 1)) == "//\n"


def test_the_master_is_the_node_of_task_0():
    assert meeting([[1], [], [0]]).address == "10.0.0.12"


def test_no_two_cores_of_a_machine_give_one_port():
    ports = {
        meeting([[0]], "127.0.0.", 1 << core, rank).port for core in range(4) for rank in range(3)
    }
    assert len(ports) == 12


@pytest.mark.parametrize(
    ("ranks_by_node", "mapping"),
    [
        ([[0, 1, 2], [3]], "(vector,(0,1,3),(1,1,1))"),
        ([[2], [], [0, 1]], "(vector,(0,1,2),(1,1,1))"),
        ([range(0, 999, 2), range(1, 999, 2)], "(vector,(0,2,1))"),
        ([[*range(0, 998, 2), 998, 999], range(1, 998, 2)], ""),
    ],
)
def test_the_mapping_is_one_that_mpich_can_read(ranks_by_node, mapping):
    assert meeting(ranks_by_node).mapping == mapping


def test_docker_has_no_pmi_and_refuses_a_job_that_asks_for_it(tmp_path):
    launch = job(task("true", count=2))
    (plan,) = plans_for(launch, Settings(tmp_path, False, 1, 1))
    with pytest.raises(SkerryError, match="use Podman or Apptainer"):
        rendezvous.into_container(plan, job("true", pmi=True), "docker")
    assert rendezvous.into_container(plan, launch, "docker") == []
    assert "PMI_" not in str(plan)
    assert "pmi" not in plan
