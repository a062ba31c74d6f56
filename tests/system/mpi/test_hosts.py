"""A daemon and two agents, each with a network, a name and shared memory of its own."""

import signal
from contextlib import closing

import pytest

from tests.daemon import eventually
from tests.netns import Network
from tests.scheduler.fleet.rig import REHEARSE, SECRET, Fleet, across
from tests.system.mpi.jobs import ending, exchanges_until

pytestmark = pytest.mark.slow

HOSTS = ["head", "left", "right"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Network() as network:
        head, *others = map(network.host, HOSTS)
        options = "--agents", f"{head.address}:8751", "--containment", "off"
        daemon = head.serve(
            tmp_path_factory.mktemp("hosts"), *options, env={"SKERRY_JOIN_TOKEN": SECRET}
        )
        with closing(Fleet(daemon)) as fleet:
            for host in others:
                # Real nodes would divide this machine's cores, which may be too few.
                fleet.add(host.name, *REHEARSE, prefix=host.prefix)
            for agent in fleet.agents:
                agent.until("up")
            fleet.addresses = {host.name: host.address for host in network.hosts}
            yield fleet


def test_an_all_reduce_over_three_hosts(fleet, ranks):
    lines = sorted(fleet.daemon.run(across(HOSTS, ranks)).splitlines())
    assert [line.partition(" on ")[0] for line in lines] == [f"{n} of 3, 1" for n in range(3)]
    assert sorted(line.partition(" on ")[2] for line in lines) == [f"{h}: sum 3" for h in HOSTS]


def test_an_all_reduce_over_tcp_and_then_an_abort_on_one_host(fleet, ranks):
    # By itself UCX finds the hosts' common kernel. Over TCP, MPICH 4.0 may hang in MPI_Finalize.
    how = {"environment": {"UCX_TLS": "tcp,self"}, "shell": {"exit-timeout": "none"}}
    job = fleet.daemon.wait(fleet.daemon.submit(across(HOSTS, ranks, "abort-late", **how)))
    assert fleet.daemon.stdout(job).count(": sum 3\n") == 3
    assert ending(job) == ("FAILED", 7, "mpi_abort", "task 2 called MPI_Abort with code 7")


@pytest.mark.parametrize("hosts", [HOSTS, HOSTS[1:]], ids=["with the daemon's", "agents only"])
def test_the_master_address_is_that_of_the_host_of_task_0(fleet, hosts):
    script = "echo $RANK $SKERRY_NODE $MASTER_ADDR $MASTER_PORT"
    output = fleet.daemon.run(across(hosts, "sh", "-c", script, shell={"torch": True}))
    first, *others = sorted(line.split() for line in output.splitlines())
    assert first[2] == fleet.addresses[first[1]]
    assert [words[2:] for words in others] == [first[2:]] * (len(hosts) - 1)


def test_killing_the_daemon_and_an_agent_amid_barriers_costs_no_job(fleet, tmp_path):
    daemon, agent = fleet.daemon, fleet.agents[0]
    job = daemon.submit(across(HOSTS, *exchanges_until(tmp_path / "enough")))
    eventually(lambda: "busy" in daemon.stdout(job))
    agent.stop(signal.SIGKILL)
    agent.start()
    daemon.restart(kill=True)
    (tmp_path / "enough").touch()
    assert daemon.wait(job)["result"] == "COMPLETED"
