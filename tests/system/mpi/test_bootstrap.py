"""The master's address, the map of tasks to nodes, and what reaches Open MPI or a container."""

import subprocess

import pytest
from msgspec.structs import replace

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.launch import pmi
from skerry.scheduler.node.launch.plan import PlanSettings
from tests.scheduler.node.rig import grant, job, machine, plans_for, task

pytestmark = pytest.mark.slow


def bootstrap(ranks_by_node, address="10.0.0.1", cores=1, first_rank=0):
    grants = [grant(cores, rank=first_rank + n) for n in range(len(ranks_by_node))]
    launch = job("true", grants=grants, on=machine(), torch=True)
    hosts = [replace(host, address=f"{address}{n}") for n, host in enumerate(launch.hosts)]
    return pmi.bootstrap_of(replace(launch, hosts=hosts), ranks_by_node)


def test_the_master_is_the_node_of_task_0():
    assert bootstrap([[1], [], [0]]).address == "10.0.0.12"


def test_no_two_cores_of_a_machine_give_one_port():
    ports = {
        bootstrap([[0]], "127.0.0.", 1 << core, rank).port for core in range(4) for rank in range(3)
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
    assert bootstrap(ranks_by_node).mapping == mapping


def test_docker_has_no_pmi_so_an_mpi_program_fails_instead_of_running_alone(tmp_path, ranks):
    launch = job(task("true", count=2))
    (plan,) = plans_for(launch, PlanSettings(tmp_path, False, 1, 1))
    with pytest.raises(SkerryError, match="use Podman or Apptainer"):
        pmi.into_container(plan, job("true", pmi=True), "docker")
    assert pmi.into_container(plan, launch, "docker") == []
    assert "pmi" not in plan
    done = subprocess.run([ranks], env=plan["tasks"][0]["variables"], capture_output=True)
    assert (done.returncode != 0, done.stdout, b"PMI" in done.stderr) == (True, b"", True)


@pytest.mark.parametrize(
    ("program", "count", "options", "given", "expected"),
    [
        ("/usr/bin/mpirun.openmpi", 1, {}, None, "^flux 0"),
        ("mpiexec", 1, {}, "ompi", "ompi 0"),
        ("python", 1, {}, None, ""),
        ("python", 2, {"pmi": False}, "^flux", "^flux"),
        ("python", 2, {"torch": True}, "^flux", "^flux"),
        ("./sum", 2, {}, "^flux", ""),
        ("./sum", 2, {}, "ompi", "ompi"),
    ],
)
def test_open_mpi_4_is_kept_from_looking_for_flux_unless_the_tasks_are_its_ranks(
    tmp_path, program, count, options, given, expected
):
    environment = {"OMPI_MCA_schizo": given} if given else {}
    launch = job(task([program], count=count), environment=environment, **options)
    (plan,) = plans_for(launch, PlanSettings(tmp_path, False, 1, 1))
    (variables,) = plan["environments"]
    variables.pop("OMPI_MCA_hook", None)
    assert [value for name, value in variables.items() if "OMPI" in name] == expected.split()


@pytest.mark.parametrize(
    ("given", "expected"), [("slurm", "^lsf,slurm"), ("^tm", "^lsf,slurm,tm"), ("rsh", "rsh")]
)
@pytest.mark.parametrize("name", ["SLURM_JOB_ID", "SLURM_JOBID", "LSB_JOBID"])
def test_a_job_keeps_the_id_of_its_submitters_and_open_mpi_is_told_to_look_away(
    tmp_path, name, given, expected
):
    launch = job(task(["python"]), environment={name: "7", "OMPI_MCA_plm": given})
    (plan,) = plans_for(launch, PlanSettings(tmp_path, False, 1, 1))
    (variables,) = plan["environments"]
    assert (variables[name], variables["OMPI_MCA_plm"]) == ("7", expected)
    assert variables["OMPI_MCA_ras"] == variables["PRTE_MCA_ras"] == "^lsf,slurm"
