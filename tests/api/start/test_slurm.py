"""`skerry start` under a real Slurm, with a slurmd on each of three hosts."""

import os
import signal
import time

import pytest

from tests.api.start.slurm import Slurm
from tests.api.start.started import Started
from tests.daemon import eventually
from tests.netns import Network

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Network() as network:
        login, *nodes = (network.host(name) for name in ("login", "n1", "n2", "n3"))
        yield Slurm(network, tmp_path_factory.mktemp("slurm"), login, nodes)


def test_ranks_meet_without_pmi_and_end_when_the_first_is_killed(slurm, two_cpus):
    allocation = [*slurm.prefix, "salloc", "-N2", "--exclusive", "-t30"]
    step = ["srun", "--ntasks-per-node=1", "-c1", "--cpu-bind=threads", "-t20"]
    before = time.time()
    with Started(launcher=[*allocation, *step]) as started:
        nodes = started.attach().nodes()
        assert [(name, node["cores"]["total"]) for name, node in nodes.items()] == [
            ("n1", 1),
            ("n2", 1),
        ]
        assert "srun bound n[1-2] to one core" in started.log
        assert "SLURM_JOB_ID" in started.told
        assert not {"SLURM_PROCID", "SLURM_NODELIST", "SLURM_NTASKS"} & set(started.told)

        job = started.running({"nodes": 2})
        assert before + 1198 <= started.job(job)["expiration"] <= time.time() + 1202
        os.kill(int(started.told["FIRST_RANK"]), signal.SIGKILL)
        assert started.finish() != 0
        assert "rank 0 is gone, so rank 1 has ended its jobs" in started.log


def test_the_queue_carries_over_to_an_allocation_on_other_hosts(slurm, tmp_path):
    def srun(hosts, minutes):
        return [*slurm.prefix, "srun", "--mpi=pmi2", f"--nodelist={hosts}", "-N2", f"-t{minutes}"]

    options = "--state", tmp_path / "state", "--rendezvous", "/proc/none"
    where = {"cwd": str(tmp_path), "nodes": 2}
    with Started(*options, launcher=srun("n1,n2", 10)) as first:
        first.attach()
        finished = first.wait(first.submit({"command": ["hostname"], **where}))
        too_long = first.submit({"command": ["hostname"], "duration": "1h", **where})
        tomorrow = [f"begin-time:{time.time() + 86400}"]
        first.submit({"command": ["hostname"], "dependencies": tomorrow})
        until_told = "hostname; [ -e go ] || exec sleep 1000"
        cut_short = first.submit({"command": ["sh", "-c", until_told], **where})
        eventually(lambda: len(first.stdout(cut_short).split()) == 2)
        slurm.run("scancel", "--signal=TERM", first.told["SLURM_JOB_ID"])
        assert first.finish() == 128 + signal.SIGTERM
        assert "takes over 3 unfinished jobs" in first.log

    (tmp_path / "go").touch()
    with Started("--wait", *options, launcher=srun("n2,n3", 120)) as second:
        assert list(second.attach().nodes()) == ["n2", "n3"]
        for job in too_long, cut_short:
            ended = second.wait(job)
            assert ended["result"] == "COMPLETED", ended
            assert [part["node"] for part in ended["placement"]] == ["n2", "n3"]
        assert sorted(second.stdout(finished).split()) == ["n1", "n2"]
        assert second.finish(3) == 3
        assert "takes over 1 unfinished job" in second.log
