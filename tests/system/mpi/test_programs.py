"""Real MPICH programs and PyTorch's variables, on one rehearsed node and on three."""

import pytest

from tests.daemon import GPU_NODE, Daemon, eventually
from tests.installs import from_conda_forge
from tests.scheduler.node.rig import python
from tests.system.mpi.jobs import ending, jobspec

pytestmark = pytest.mark.slow

PATIENT = {"exit-timeout": "none"}  # so that nothing but PMI can end the job
layouts = pytest.mark.parametrize("nodes", [1, 3])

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


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE, "--nodes", 3])
    yield daemon.start()
    daemon.close()


def sums(output):
    return sorted(output.splitlines())


def test_a_program_starts_from_the_command_line(rehearsal, ranks):
    done = rehearsal.cli("run", "-N1", "-n4", ranks)
    assert (done.returncode, done.stderr) == (0, "")
    assert sums(done.stdout) == [f"{rank} of 4, 4 on node0: sum 6" for rank in range(4)]


@pytest.mark.timeout(600)
def test_open_mpi_5_fails_instead_of_running_each_task_as_a_world_of_its_own(rehearsal, tmp_path):
    home = from_conda_forge(tmp_path / "open-mpi", "openmpi=5")
    program = python(
        f"import ctypes; mpi = ctypes.CDLL('{home}/lib/libmpi.so', ctypes.RTLD_GLOBAL)\n"
        "size = ctypes.c_int(); mpi.MPI_Init(None, None)\n"
        "mpi.MPI_Comm_size(mpi.ompi_mpi_comm_world, ctypes.byref(size)); mpi.MPI_Finalize()\n"
        "print(size.value, end='')"
    )
    mpirun = home / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2

    direct = rehearsal.cli("run", "-n2", *program)
    assert (direct.returncode != 0, direct.stdout) == (True, "")
    assert "Skerry-has-no-PMIx" in direct.stderr
    assert rehearsal.cli("run", "-n2", "-o", "pmi=off", *program).stdout == "11"
    assert rehearsal.cli("run", "-c2", *mpirun, *program).stdout == "22"


def test_a_wrapper_script_keeps_its_own_descriptors(rehearsal, ranks):
    command = ["sh", "-c", f"exec 3>&1 4>&1 9>&1; {ranks}; true"]
    assert sums(rehearsal.run(jobspec(command, 2, 1))) == [
        f"{rank} of 2, 2 on node0: sum 1" for rank in range(2)
    ]


def test_a_lone_task_may_run_one_program_after_another(rehearsal, ranks):
    spec = jobspec(["sh", "-c", f"{ranks} && {ranks}"], 1)
    spec["attributes"]["system"]["environment"] = {"PMI_FD": "1", "PMI_SIZE": "8"}
    assert rehearsal.run(spec) == "0 of 1, 1 on node0: sum 0\n" * 2


def test_ranks_know_which_of_them_share_a_node(rehearsal, ranks):
    output = rehearsal.run(jobspec([ranks], 4, 2, taskmap={"scheme": "cyclic"}))
    assert sums(output) == [f"{rank} of 4, 2 on node{rank % 2}: sum 6" for rank in range(4)]


def test_a_node_without_tasks_is_not_waited_for(rehearsal, ranks):
    spec = jobspec([ranks], 3, 3)
    spec["tasks"][0]["count"] = {"total": 2}
    assert sums(rehearsal.run(spec)) == [f"{n} of 2, 1 on node{n}: sum 1" for n in range(2)]


@layouts
def test_an_abort_ends_the_job_with_its_code(rehearsal, ranks, nodes):
    # Left to themselves, these scripts would outlast the program and then exit with a greater code.
    command = ["sh", "-c", f"trap 'exit 99' TERM; {ranks} abort; sleep 600"]
    job = rehearsal.wait(rehearsal.submit(jobspec(command, 3, nodes, **PATIENT)))
    assert ending(job) == ("FAILED", 7, "mpi_abort", "task 2 called MPI_Abort with code 7")


def test_a_fatal_error_of_mpi_is_told_from_a_call_of_abort(rehearsal, ranks):
    job = rehearsal.wait(rehearsal.submit(jobspec([ranks, "err"], 2, **PATIENT)))
    assert job["reason"]["message"].startswith("task 1 aborted on the MPI error")
    assert "Invalid rank" in rehearsal.get(f"/v1/jobs/{job['id']}/stderr").text


@pytest.mark.parametrize("options", [{}, {"pmi": "simple"}])
def test_a_lone_program_exits_with_the_code_of_its_abort(rehearsal, ranks, options):
    job = rehearsal.wait(rehearsal.submit(jobspec([ranks, "abort"], 1, **options)))
    assert ending(job)[:2] == ("FAILED", 7)


@pytest.mark.parametrize(
    ("how", "code", "deed"),
    [("crash", 137, "was killed by signal 9"), ("quit", 0, "exited with code 0")],
)
def test_a_rank_that_dies_after_init_ends_the_job(rehearsal, ranks, how, code, deed):
    job = rehearsal.wait(rehearsal.submit(jobspec([ranks, how], 2, 1, **PATIENT)))
    assert ending(job) == ("FAILED", code, "mpi", f"task 1 {deed} without calling MPI_Finalize")


@layouts
def test_a_rank_that_dies_before_init_ends_the_job(rehearsal, ranks, nodes):
    command = ["sh", "-c", f'[ "$PMI_RANK" = 1 ] && exit 3; trap "exit 99" TERM; {ranks}']
    job = rehearsal.wait(rehearsal.submit(jobspec(command, 3, nodes, **PATIENT)))
    assert ending(job)[:3] == ("FAILED", 3, "mpi")
    assert "exited with code 3 while others waited for it in MPI_Init" in job["reason"]["message"]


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
