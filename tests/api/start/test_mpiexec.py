"""`skerry start` under MPICH's mpiexec and under Skerry itself, which both offer PMI-1."""

import os
import sys

import pytest

from tests import needs
from tests.api.start.started import Started
from tests.daemon import GPU_NODE, SKERRY
from tests.scheduler.discovery.fake_nvml import gpu

pytestmark = pytest.mark.slow


def mpiexec_over(login, hosts, directory):
    """Its "ssh" enters the host's namespaces."""
    remote_shell = directory / "enter"
    cases = "".join(f"{host.name}) pid={host.pid};; " for host in hosts)
    remote_shell.write_text(
        f'#!/bin/sh\ncase $1 in {cases}esac; shift\nexec nsenter -t $pid -n -u -m sh -c "$*"\n'
    )
    remote_shell.chmod(0o755)
    how = ["-launcher", "rsh", "-launcher-exec", remote_shell]
    names = ",".join(host.name for host in hosts)
    return [*login.prefix, needs.program("mpiexec.mpich"), *how, "-hosts", names]


def test_each_of_three_hosts_offers_just_what_it_was_granted(network, tmp_path, four_gpus):
    login, *hosts = (network.host(name) for name in ("login", "c", "a", "b"))
    # Rank 0's first address leads nowhere, and its second is also each other host's own.
    hosts[0].run("ip", "address", "add", "10.1.0.1/32", "dev", "lo")
    for host in hosts:
        host.run("ip", "address", "add", "10.2.0.1/32", "dev", "lo")
    grants = f"0) v=3,1;; 1) v=;; 2) v={gpu(2).uuid};;"
    grant = [
        "sh",
        "-c",
        f'case $PMI_RANK in {grants} esac; CUDA_VISIBLE_DEVICES=$v exec "$@"',
        "sh",
    ]
    launcher = [*mpiexec_over(login, hosts, tmp_path), *grant]
    # With PMI the hosts need no shared directory.
    options = "--containment", "off", "--rendezvous", "/proc/none"
    with Started(*options, launcher=launcher, env=four_gpus) as started:
        nodes = started.attach().nodes()
        gpus = [(name, [each["id"] for each in node["gpus"]]) for name, node in nodes.items()]
        assert gpus == [("c", [1, 3]), ("a", []), ("b", [2])]
        assert not [name for name in started.told if name.startswith(("PMI", "MPI", "HYDI"))]
        assert sorted(started.run({"command": ["hostname"], "nodes": 3}).split()) == ["a", "b", "c"]
        started.running({"nodes": 3})
        assert started.finish(5) == 5
        assert "BAD TERMINATION" not in started.output


def test_ranks_on_one_host_divide_it(two_cpus, four_gpus):
    pin = ["taskset", "-c", ",".join(map(str, two_cpus))]
    launcher = [*pin, needs.program("mpiexec.mpich"), "-n", "3"]
    with Started("--containment", "off", launcher=launcher, env=four_gpus) as started:
        nodes = list(started.attach().nodes().values())
        if len(nodes) == 1:
            pytest.skip("needs two cores, and the first two CPUs are threads of one")
        assert nodes[1]["name"] == f"{nodes[0]['name']}-rank1"
        assert [node["cpus"] for node in nodes] == list(map(str, two_cpus))
        assert [[each["id"] for each in node["gpus"]] for node in nodes] == [[0, 1], [2, 3]]
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        assert 0 < sum(node["memory"] for node in nodes) <= installed
        assert "no core was left for 1 rank" in started.log
        assert started.finish(0) == 0


def test_a_rank_that_never_comes_is_named():
    absent = ["sh", "-c", '[ $PMI_RANK = 1 ] && exec sleep 1000; exec "$@"', "sh"]
    launcher = [needs.program("mpiexec.mpich"), "-n", "2", *absent]
    with Started("--join-timeout", "1", launcher=launcher) as started:
        assert started.finish() != 0
        assert "rank 1 of 2 did not join within 1 s" in started.log


def test_a_job_of_skerry_is_an_allocation_too(serve):
    outer = serve("--topology", GPU_NODE, "--nodes", 2)
    ask = "from skerry.api.client import rest; print(rest.RestClient().instance()['expiration'])"
    inner = [*SKERRY, "start", "--topology", str(GPU_NODE), "--", sys.executable, "-c", ask]
    runtime = {"XDG_RUNTIME_DIR": str(outer.runtime), "TMPDIR": str(outer.runtime)}
    job = outer.wait(
        outer.submit({"command": inner, "nodes": 2, "duration": 600, "environment": runtime})
    )
    said = outer.get(f"/v1/jobs/{job['id']}/stderr").text
    assert job["result"] == "COMPLETED" and "80 cores, 8 GPUs on node[0-1]" in said, said
    assert float(outer.stdout(job)) == pytest.approx(job["expiration"], abs=1)
