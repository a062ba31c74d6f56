"""`skerry start` keeps to its grant under a real Slurm that binds nothing and hides nothing."""

import os
import shlex
import socket
import subprocess

import pytest

from skerry.api.start.allocation import SlurmJob
from skerry.api.start.launchers import World
from skerry.scheduler.discovery import sysfs
from skerry.scheduler.discovery.host import Host
from tests import needs
from tests.api.start.slurm import TRUSTING, Slurm
from tests.api.start.started import Started, environment
from tests.daemon import SKERRY
from tests.netns import Network

pytestmark = pytest.mark.slow

MB = 1 << 20


@pytest.fixture(scope="module")
def _single_threads():
    cores = sysfs.read(Host()).cores
    if not 2 <= len(cores) == len(os.sched_getaffinity(0)) == os.cpu_count():
        pytest.skip("needs all of two or more cores, of one thread each")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, _single_threads):
    with Network() as network:
        login, node = network.host("login"), network.host("n1")
        yield Slurm(network, tmp_path_factory.mktemp("slurm"), login, [node], TRUSTING)


def offer(started):
    [node] = started.attach().nodes().values()
    assert node["cores"]["total"] == 1
    return node["cpus"], [gpu["id"] for gpu in node["gpus"]], node["memory"] // MB


def test_two_jobs_on_one_node_each_offer_their_own_part(slurm, four_gpus):
    srun = [*slurm.prefix, "srun", "-c1"]
    with_gpus = [*srun, "--gres=gpu:2", "--mem=700", "env", "-u", "CUDA_VISIBLE_DEVICES"]
    holder = [*srun, "--gres=gpu:1", "sh", "-c", "echo; read end"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with Started(launcher=with_gpus, env=four_gpus) as second:
            cpus, gpus, memory = offer(second)
            assert (gpus, memory) == ([1, 2], 700)
            assert " 2 of the 4 GPUs that it sees on n1" in second.log
            assert second.finish(0) == 0
    with Started(launcher=srun, env=four_gpus) as third:
        assert offer(third) == ("0", [], 500)  # the core that the first had
        assert cpus != "0"
        assert third.finish(0) == 0


def test_two_steps_of_one_job_take_different_cores(slurm):
    job = slurm.run("sh", "-c", "salloc --no-shell -n2 2>&1").split("allocation ")[1].split()[0]
    step = [*slurm.prefix, "srun", f"--jobid={job}", "-n1", "-c1", "--exact"]
    try:
        with Started(launcher=step) as one, Started(launcher=step) as other:
            assert offer(one)[0] != offer(other)[0]
            assert (one.finish(0), other.finish(0)) == (0, 0)
    finally:
        slurm.run("scancel", job)


def test_the_login_node_is_no_part_of_an_allocation(slurm, tmp_path):
    command = [*slurm.prefix, "salloc", *SKERRY, "start", "--", "true"]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert done.returncode != 0
    assert "has nothing of login; run `srun skerry start`" in done.stderr


@pytest.mark.usefixtures("_single_threads")
def test_without_scontrol_the_variables_cap_it_and_mpiexec_stays_in_its_job(tmp_path, four_gpus):
    mpiexec = needs.program("mpiexec.mpich")
    for name in "scontrol", "squeue", "srun", "ssh":
        (tmp_path / name).touch(0o755)
        (tmp_path / name).write_text("#!/bin/sh\necho no answer >&2; exit 1\n")
    told = (
        "SLURM_JOB_ID=77 SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_CPU=300 SLURM_JOB_NODELIST=n[1-2] "
        "SLURM_NNODES=2 SLURM_TASKS_PER_NODE=1(x2) HYDRA_BOOTSTRAP=slurm "
        "HYDRA_LAUNCHER_EXTRA_ARGS=--external-launcher"
    )
    inside = dict(word.split("=") for word in told.split())
    inside["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    with Started(env=four_gpus | inside) as started:
        assert offer(started)[1:] == ([], 300)
        assert "cannot ask Slurm which they are (no answer)" in started.log
        assert not [name for name in started.told if name.startswith("HYDRA")]
        # As from a shell that was attached, and so still has the allocation's variables.
        ranks = {"command": shlex.split(f"{mpiexec} -n 2 echo rank"), "environment": inside}
        assert started.run(ranks) == "rank\nrank\n"
        assert started.finish(0) == 0


def test_with_all_of_the_cores_it_speaks_only_of_gpus(tmp_path, four_gpus):
    told = {"SLURM_JOB_ID": "77", "SLURM_CPUS_ON_NODE": str(os.cpu_count()), "SLURM_JOB_GPUS": "1"}
    (tmp_path / "scontrol").touch(0o755)
    (tmp_path / "scontrol").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "squeue").symlink_to("scontrol")
    with Started(env=four_gpus | told | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as started:
        started.attach()
        assert "granted job 77 1 of the 4 GPUs that" in started.log
        assert "same cores" not in started.log
        assert started.finish(0) == 0


@pytest.mark.parametrize(
    ("shape", "cpu_ids", "count", "mask", "cpus"),
    [
        ((2, 2, 2, 8), "2-3,6-7", 4, range(8), {2, 6, 3, 7}),
        ((2, 2, 2, 4), "4-5", 1, range(8), {1, 5}),  # cores count as CPUs
        ((8, 1, 1, 8), "2-3", 2, range(8), {2, 6}),  # each thread was declared a socket
        ((2, 2, 2, 8), "4-5", 2, [0, 4], {1, 5}),  # a launcher chose another job's core
    ],
)
def test_slurms_numbers_name_cores_socket_by_socket(tmp_path, shape, cpu_ids, count, mask, cpus):
    """On a machine whose CPUs alternate between two sockets, with second threads from 4 up."""
    for cpu in range(8):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
        (topology / "core_siblings_list").write_text("1,3,5,7" if cpu % 2 else "0,2,4,6")
    node = "NodeName=n Sockets={} CoresPerSocket={} ThreadsPerCore={} CPUTot={}".format(*shape)
    row = f"  Nodes={socket.gethostname()} CPU_IDs={cpu_ids} Mem=0 GRES="
    (tmp_path / "scontrol").touch(0o755)
    (tmp_path / "scontrol").write_text(
        f"#!/bin/sh\n[ $3 = job ] && echo 'JobId=7 JobName=x\n{row}' || echo '{node}'\n"
    )
    environ = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": str(count)}
    host = Host(tmp_path, {}, frozenset(mask))
    assert SlurmJob(environ, World(), host).cpus() == cpus
