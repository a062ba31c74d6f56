"""The command lines of containers on hardware, and for users, that the tests cannot have."""

import os
import pwd
import subprocess

import pytest
from msgspec.structs import replace

from skerry.jobspec.model import Affinity, Container
from skerry.scheduler.model.allocation import Slot
from skerry.scheduler.model.inventory import Gpu, MigSlice
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.launch.plan import PlanSettings
from tests import needs
from tests.scheduler.node.rig import grant, job, machine, nvidia, plans_for

NVIDIA = machine(
    gpus=[nvidia(0), nvidia(1), nvidia(2, mig_mode=True, slices=(MigSlice("MIG-a", "1g.10gb"),))]
)
AMD = machine(gpus=[Gpu(n, "amd", 2 - n, f"0000:0{n}:00.0") for n in range(3)])
PER_TASK = Affinity("per-task")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    for name in ("podman", "docker", "apptainer"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def plan(runtime, *slots, real=True, uid=None, on=NVIDIA, held=None, **fields):
        container = Container("ubuntu", runtime=runtime)
        launch = job(
            ["run"], grants=[grant(*slots, **held or {})], on=on, container=container, **fields
        )
        hooks = [Containers(real=real, dri=tmp_path).apply]
        settings = PlanSettings(tmp_path, real, 5, 1000, hooks)
        return plans_for(replace(launch, uid=os.geteuid() if uid is None else uid), settings)[0]

    return plan


def values(task, option):
    return [word.partition("=")[2] for word in task["argv"] if word.startswith(f"{option}=")]


def test_podman_gets_each_tasks_gpu_or_slice_by_uuid(plan):
    tasks = plan("podman", (1, 2), Slot("task", 2, slices=1), gpu_affinity=PER_TASK)["tasks"]

    devices = [values(task, "--device") for task in tasks]
    assert devices == [["nvidia.com/gpu=GPU-1a"], ["nvidia.com/gpu=MIG-a"]]
    assert [task["variables"]["CUDA_VISIBLE_DEVICES"] for task in tasks] == ["GPU-1a", "MIG-a"]


def test_apptainer_is_narrowed_by_uuid_and_gets_no_name_that_would_end_its_script(plan):
    made = plan(
        "apptainer", (1, 2), environment={"A": "1", "BASH_FUNC_f%%": "()", "LD_PRELOAD": "x"}
    )

    (task,), (environment,) = made["tasks"], made["environments"]
    assert task["argv"][-4:] == ["--nv", "--", "docker://ubuntu", "run"]
    assert task["variables"]["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == "GPU-1a"
    assert environment["APPTAINERENV_A"] == "1"
    assert (
        not {"APPTAINERENV_BASH_FUNC_f%%", "APPTAINERENV_PATH", "LD_PRELOAD"} & environment.keys()
    )


def test_amd_gpus_are_renumbered_only_if_the_container_has_just_their_device_files(plan, tmp_path):
    def passed():
        tasks = plan("docker", (1, 1), (2, 6), on=AMD, gpu_affinity=PER_TASK)["tasks"]
        names = "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
        return [(values(one, "--device")[1:], *map(one["variables"].get, names)) for one in tasks]

    assert passed() == [([str(tmp_path)], "2", "0"), ([str(tmp_path)], "1,0", "0,1")]

    nodes = [str(tmp_path / f"renderD{128 + n}") for n in range(3)]
    (tmp_path / "by-path").mkdir()
    for gpu, node in zip(AMD.gpus, nodes, strict=True):
        os.mkfifo(node)
        (tmp_path / "by-path" / f"pci-{gpu.pci_bus_id}-render").symlink_to(node)
    assert passed() == [(nodes[:1], "0", "0"), (nodes[1:], "0,1", "0,1")]


def test_a_rehearsal_passes_no_device_cpu_or_memory_of_the_recorded_machine(plan):
    (task,) = plan("docker", (1, 2), held={"memory": 1 << 30}, real=False)["tasks"]

    assert values(task, "--gpus") + values(task, "--cpuset-cpus") + values(task, "--memory") == []
    assert task["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-1a"


def test_another_users_container_has_that_users_ids_and_none_of_the_daemons_settings(
    plan, monkeypatch
):
    needs.root()
    user = next(each for each in pwd.getpwall() if each.pw_uid)
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", "the daemon's")

    made = plan("docker", 1, uid=user.pw_uid)

    (task,), (environment,) = made["tasks"], made["environments"]
    assert values(task, "--user") == [f"{user.pw_uid}:{user.pw_gid}"]
    assert "no-new-privileges" in values(task, "--security-opt")
    assert (environment["HOME"], "DOCKER_AUTH_CONFIG" in environment) == (user.pw_dir, False)


def test_dockers_container_gets_a_shell_only_to_set_what_docker_cannot(plan):
    def inside(**options):
        argv = plan("docker", 1, **options)["tasks"][0]["argv"]
        return argv[argv.index("ubuntu") + 1 : -1]

    assert inside(umask=0o22, rlimits=(("as", -1),)) == inside(umask=0o2) == []
    preamble = inside(umask=0o27, rlimits=(("as", 1 << 30),))
    shown = subprocess.check_output([*preamble, "/bin/sh", "-c", "umask; ulimit -v"], text=True)
    assert shown.split() == ["0027", "1048576"]
