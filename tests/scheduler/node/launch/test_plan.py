"""Plans of one jobspec have their work done once, and yet each is its own job's."""

import copy
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec.model import Container, File
from skerry.scheduler.model.parts import Notice
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.launch.hooks import commands
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.launch.hooks.mps import Mps
from skerry.scheduler.node.launch.plan import PlanSettings
from tests.scheduler.node.rig import grant, job, machine, nvidia, plans_for

GPUS = machine(gpus=[nvidia(0, memory=8 << 30)])
SHARE = grant(1, gpu_shares=((0, 1 << 30),))


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "podman").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    mps = Mps(tmp_path, tmp_path, GPUS, is_real=False, enabled=False)
    hooks = [mps.apply, commands.apply, Containers(real=True).apply]
    return lambda launch: plans_for(launch, PlanSettings(Path("/state"), True, 5, 1, hooks))[0]


@pytest.mark.parametrize(
    "fields",
    [{}, {"nested": "flux"}, {"pmi": True, "torch": True}, {"container": Container("ubuntu")}],
    ids=["plain", "nested", "pmi", "container"],
)
def test_a_later_plan_leaves_an_earlier_one_alone(plan, fields):
    files = (File("script", 0o100700, b"true"),)
    first = job("x", grants=[SHARE], on=GPUS, files=files, rlimits=(("nofile", 9),), **fields)
    earlier = plan(replace(first, warnings=[Notice(10, 1.0)]))
    before = copy.deepcopy(earlier)

    later = plan(replace(first, job=first.job + 1, copy=3))

    assert earlier == before
    assert "warnings" not in later
    assert len(later["tasks"]) == 1
    assert len(later["files"]) == len(earlier["files"])
    assert earlier["tmpdir"] not in repr(later)


def test_one_jobspec_is_corrected_for_each_node_that_it_runs_on(plan):
    here = job("x", environment={"HOSTNAME": "login"}, copy=1)
    there = replace(job("x", grants=[grant(1, rank=1)]), jobspec=here.jobspec)

    (first,), (second,) = plan(here)["environments"], plan(there)["environments"]

    assert (first["HOSTNAME"], second["HOSTNAME"]) == ("node0", "node1")
    assert "SKERRY_JOB_CC" not in second


def test_a_full_cache_forgets_only_its_oldest_result():
    calls = []
    measure = cached(lambda items, extra: calls.append(extra) or len(items), 2, by_id=1)
    items = []

    for extra in "a", "b", "a", "c", "b", "a":
        measure(items, extra)
    measure([], "a")  # equal, but another object

    assert calls == ["a", "b", "c", "a", "a"]
