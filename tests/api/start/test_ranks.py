"""Launchers' variables, the division of a host, and the channel between ranks."""

import asyncio
import re
import time
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.api.start.allocation import find_end
from skerry.api.start.launchers import World, find_world, without_launcher
from skerry.api.start.offer import divide
from skerry.api.start.peers import FileRendezvous, FollowerChannel, Hello, LeaderChannel
from skerry.api.start.session import Command
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import Core, Gpu, Inventory

STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=prterun-a-1@1"
JSRUN = "JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=6 PMIX_NAMESPACE=3 LSB_JOBID=99"
FLUX = "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f2B"
PALS = "PALS_RANKID=1 PALS_APID=ab-12 PBS_JOBID=5.head PMI_RANK=1 PMI_SIZE=3"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("text", "world"),
    [
        ("", World()),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=3", World()),  # a batch script
        (f"{STEP} SLURM_STEP_ID=4294967290", World()),  # salloc's shell
        (STEP, World(1, 3, "srun", "srun-2-7")),
        (f"{STEP} SLURM_STEP_ID=3", World(1, 3, "srun", "srun-3-7")),
        (f"{STEP} SLURM_RESTART_COUNT=1", World(1, 3, "srun", "srun-2-7-1")),
        (f"{STEP} {OPEN_MPI}", World(4, 8, "mpirun", "mpirun-prterun-a-1@1-7")),
        (f"{OPEN_MPI} {JSRUN}", World(2, 6, "jsrun", "jsrun-3-99")),
        (PALS, World(1, 3, "PALS", "PALS-ab-12-5.head")),
        (f"{PALS} {STEP}", World(1, 3, "srun", "srun-2-7")),
        (FLUX, World(1, 2, "flux", "flux-f2B")),
        (f"{FLUX} FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 {STEP}", World(1, 3, "srun", "srun-2-7")),
    ],
)
def test_the_innermost_launcher_names_the_rank_and_the_launch(text, world):
    assert find_world(variables(text)) == world
    assert find_world(without_launcher(variables(text))) == World()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{STEP} SLURM_PROCID=3", "SLURM_PROCID='3', SLURM_STEP_NUM_TASKS='3'"),
        ("PMI_RANK=1 PMI_SIZE=2 PMI_FD=999", "PMI socket is closed"),
        ("PALS_RANKID=0 PALS_APID=ab-12", "set PMI_SIZE to their number"),
        ("PMI_PORT=a:1 PMI_ID=1", "without -pmi-port"),
    ],
)
def test_a_launch_that_cannot_be_joined_is_not_taken_for_none(text, message):
    with pytest.raises(SkerryError, match=message):
        find_world(variables(text))


@pytest.mark.parametrize(("name", "why"), [("missing", "No such file"), ("crlf", "line ends")])
def test_a_command_that_cannot_run_ends_as_in_a_shell(tmp_path, capsys, name, why):
    (tmp_path / "crlf").touch(0o755)
    (tmp_path / "crlf").write_bytes(b"#!/bin/sh\r\n")

    async def run():
        return await Command([str(tmp_path / name)], {}).ended

    assert asyncio.run(run()) == 127
    assert re.search(f"cannot run .*{name}: .*{why}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("shown", "minutes", "warns"),
    [("26:05 L", 1565, False), ("-", None, False), ("0:10 E", None, True), ("0:3 X", None, True)],
)
def test_only_a_run_limit_of_lsf_is_an_end(tmp_path, capsys, shown, minutes, warns):
    (tmp_path / "bjobs").touch(0o755)
    asked = "[ \"$4 $LSB_HMS_TIME_FORMAT\" = '9[2] N' ]"
    (tmp_path / "bjobs").write_text(f"#!/bin/sh\n{asked} && echo '{shown}'\n")
    end = find_end({"PATH": str(tmp_path), "LSB_JOBID": "9", "LSB_JOBINDEX": "2"}, None)
    assert (end and round((end - time.time()) / 60)) == minutes
    assert ("say it with --time-limit" in capsys.readouterr().err) == warns


def test_the_users_own_settings_are_kept():
    kept = variables(
        "OMPI_MCA_btl=tcp OMPI_CC=gcc SLURM_ARRAY_TASK_ID=4 FLUX_HOME=x PATH=/bin OMPI_HOME=/o "
        "PMIX_INSTALL_PREFIX=/o PMIX_LIBDIR=/o/lib PMIX_MCA_gds=hash PRTE_MCA_plm=ssh "
        "PRTE_PREFIX=/o HYDRA_LAUNCHER=ssh"
    )
    dropped = variables(
        "OMPI_MCA_ess=pmi PMI_FD=5 PMIX_RANK=1 PMIX_SERVER_TMPDIR=/t PRTE_LAUNCHED=1 "
        "PRTE_MCA_ess=pals I_MPI_HYDRA_BOOTSTRAP=slurm OMPI_MCA_plm=slurm "
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS=--external-launcher"
    )
    assert without_launcher(kept | dropped) == kept


def inventory(cores, gpus=()):
    return Inventory(
        tuple(Core(id, (core, core + 64), 0, 0) for id, core in enumerate(sorted(cores))),
        tuple(Gpu(id, "nvidia", id, uuid=f"GPU-{id}") for id in sorted(gpus)),
    )


def test_equal_grants_are_cut_into_blocks():
    portions = divide(dict.fromkeys((0, 5), inventory(range(4), range(3))))
    assert portions[0] == ([0, 64, 1, 65], ["GPU-0", "GPU-1"], 0.5)
    assert portions[5] == ([2, 66, 3, 67], ["GPU-2"], 0.5)


some = st.sets(st.integers(0, 7), min_size=1)


@settings(max_examples=50)
@given(st.lists(st.builds(inventory, some, some), min_size=2, max_size=10))
def test_each_core_and_gpu_goes_to_one_rank_that_was_granted_it(grants):
    portions = divide(dict(enumerate(grants)))
    granted = [{cpu for core in grant.cores for cpu in core.cpus} for grant in grants]
    assert sorted(cpu for portion in portions.values() for cpu in portion.cpus) == sorted(
        set().union(*granted)
    )
    devices = [device for portion in portions.values() for device in portion.devices]
    assert len(devices) == len(set(devices))
    assert portions[0].cpus
    for rank, portion in portions.items():
        assert set(portion.cpus) <= granted[rank]
        assert set(portion.devices) <= {gpu.uuid for gpu in grants[rank].gpus if portion.cpus}


def test_only_a_rank_whose_key_was_posted_gets_through_even_after_a_stale_card(tmp_path):
    world, here = World(1, 2), ("127.0.0.1", 0)
    first, second = (FileRendezvous(rank, tmp_path, "launch") for rank in (0, 1))

    async def meet():
        with closing(LeaderChannel(world, here)) as earlier:
            earlier.open(first)
        with closing(LeaderChannel(world, here)) as leader, closing(FollowerChannel()) as follower:
            second.post(follower.card)
            dialling = asyncio.create_task(follower.dial(world, second, 30))
            await asyncio.sleep(0)
            leader.open(first)
            assert await dialling == "127.0.0.1"
            follower.send(Hello("host"))
            assert await leader.receive(30) == (1, Hello("host"))
            refusal = pytest.raises(SkerryError, match="could not reach rank 0")
            with closing(FollowerChannel()) as stranger, refusal:
                await stranger.dial(world, second, 0.3)

    asyncio.run(meet())


def test_a_rank_without_a_shared_directory_says_what_it_needs(tmp_path):
    async def call():
        with closing(FollowerChannel()) as follower:
            await follower.dial(World(1, 2), FileRendezvous(1, tmp_path, "launch"), 0.1)

    message = rf"rank 0 of 2 did not join.*{re.escape(str(tmp_path))}.*--rendezvous.*--mpi=pmi2"
    with pytest.raises(SkerryError, match=message):
        asyncio.run(call())
