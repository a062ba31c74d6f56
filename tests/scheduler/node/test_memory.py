"""Whom the kernel kills when memory runs out. That happens only in small cgroups of the tests'."""

import os
import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from skerry.scheduler.node.shepherd.cgroups import Cgroups
from skerry.scheduler.node.shepherd.hierarchies import REST, UNIFIED, own_cgroups
from tests import needs
from tests.daemon import Daemon, eventually
from tests.scheduler.fleet.rig import fleet_in, waiting_for
from tests.scheduler.node.trial import filling

MIB = 1 << 20
# Each is smaller than the daemon and than the shepherd.
SWARM = "for _ in $(seq 150); do dd if=/dev/zero bs=5M count=1 status=none | sleep 100 & done; wait"

pytestmark = [
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs"),
    pytest.mark.slow,
]


@pytest.fixture
def within(tmp_path):
    """Makes a cgroup of so many MiB, and returns the prefix that runs a command there."""
    needs.root()
    with closing(Cgroups(tmp_path)) as cgroups:
        is_able, why = cgroups.open()["memory"]
        if not is_able:
            pytest.skip(f"needs containment of memory: {why}")

        def prefix(mebibytes):
            (made,) = cgroups.take({"memory": mebibytes * MIB}).directories.values()
            enter = f"cd {made}; cd {REST} 2>&-; echo $$ > cgroup.procs"
            return ["sh", "-c", f'({enter}) && exec "$@"', "sh"]

        yield prefix


def holding(mebibytes, directory, name="held"):
    """Says that it has them by making a file, and keeps them until there is one named `done`."""
    wait = waiting_for(directory / "done")
    source = f"import os; x = b'x' * {mebibytes * MIB}; os.system('> {directory / name}; {wait}')"
    return [sys.executable, "-Sc", source]


def shell(line, **fields):
    return {"command": ["sh", "-c", line], **fields}


def batch(daemon, script, *options):
    done = daemon.cli("batch", *options, input=f"#!/bin/sh\n{script}\n")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def inside(daemon, owner, jobspec):
    return daemon.submit(jobspec, instance=owner)


def killed(daemon, job):
    reason = daemon.wait(job)["reason"]
    assert reason["code"] == "oom", reason
    return reason["message"]


def has_cgroup(name):
    places = {own_cgroups().get(kind) for kind in ("memory", UNIFIED)} - {None}
    return any(name in found for place in places for _, found, _ in os.walk(place))


def finish(daemon, *jobs):
    (daemon.directory / "done").touch()
    assert [daemon.wait(job)["result"] for job in jobs] == ["COMPLETED"] * len(jobs)


def test_a_job_that_asked_for_no_memory_is_killed_before_any_that_is_within_its_own(
    within, tmp_path
):
    with Daemon(tmp_path, [], prefix=within(700)) as daemon:
        honest = daemon.submit({"command": holding(400, tmp_path), "memory": "430MB"})
        eventually((tmp_path / "held").exists)
        shepherd = daemon.shepherd()
        for hog in filling(600), f"{filling(600)}; true", SWARM:
            message = killed(daemon, daemon.submit(shell(hog)))
            assert message.startswith("the node ran out of memory; its own processes had used up ")
            assert 50 < float(message.split(" MiB")[0].split()[-1]) < 300
        finish(daemon, honest)
        assert (daemon.process.poll(), daemon.shepherd()) == (None, shepherd)

        # An instance within its memory is such a job, whatever its own jobs ask for.
        (tmp_path / "done").unlink()
        owner = batch(daemon, "sleep 100", "--mem", "450MB")
        inner = inside(daemon, owner, {"command": holding(400, tmp_path, "inner")})
        eventually((tmp_path / "inner").exists)
        assert killed(daemon, daemon.submit(shell(filling(600)))).startswith("the node ran out")
        finish(daemon, inner)


def test_a_job_that_is_killed_near_its_own_limit_is_not_said_to_have_exceeded_it(within, tmp_path):
    with Daemon(tmp_path, [], prefix=within(500)) as daemon:
        first = f"echo 1000 > /proc/self/oom_score_adj; exec {shlex.join(holding(280, tmp_path))}"
        honest = daemon.submit(shell(first, memory="300MB"))
        eventually((tmp_path / "held").exists)
        daemon.submit(shell(filling(200)))
        assert killed(daemon, honest).startswith("the node ran out of memory")


def test_the_daemon_and_the_shepherd_are_the_last_to_be_killed(within, tmp_path):
    with Daemon(tmp_path, [], prefix=within(2048)) as daemon:
        show = "cat /proc/self/oom_score_adj"
        asked, unasked = (int(daemon.run(shell(show, **how))) for how in ({"memory": "1GB"}, {}))
        ours = daemon.process.pid, daemon.shepherd()
        scores = [int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in ours]
        assert max(scores) + 250 < asked <= unasked - 500


def test_the_jobs_of_an_instance_share_its_memory_with_its_script(within, tmp_path):
    with Daemon(tmp_path, [], prefix=within(2048)) as daemon:
        script = f"{shlex.join(holding(40, tmp_path, 'script'))}; sleep 100"
        owner = batch(daemon, script, "-c2", "--mem", "300MB")
        honest = inside(daemon, owner, {"command": holding(160, tmp_path), "memory": "180MB"})
        eventually(lambda: (tmp_path / "script").exists() and (tmp_path / "held").exists())
        daemon.restart(kill=True)

        exceeded = f"ran out of memory: the instance of {owner} needed more than its 300 MiB; its"
        assert killed(daemon, inside(daemon, owner, shell(filling(110)))).startswith(exceeded)
        modest = inside(daemon, owner, shell(f"{filling(40)}; cat /proc/self/cgroup; sleep 0.3"))
        assert daemon.wait(modest)["result"] == "COMPLETED"

        middle = batch(daemon, "sleep 100", "--instance", owner)
        assert killed(daemon, inside(daemon, middle, shell(filling(110)))).startswith(exceeded)
        daemon.cancel(middle)
        small = batch(daemon, filling(60), "--instance", owner, "--mem", "40MB")
        assert f"the instance of {small} needed more than its 40 MiB" in killed(daemon, small)

        (name,) = {word for word in daemon.stdout(modest).split("/") if "instance-" in word}
        assert has_cgroup(name)
        finish(daemon, honest)
        assert daemon.job(owner)["state"] == "RUN"
        daemon.cancel(owner)
        eventually(lambda: not has_cgroup(name))


def test_a_large_job_in_a_large_instance_outlives_those_that_asked_for_none(within, tmp_path):
    unprivileged = [needs.program("setpriv"), "--bounding-set=-sys_resource"]
    with Daemon(tmp_path, [], prefix=[*within(800), *unprivileged]) as daemon:
        owner = batch(daemon, "sleep 100", "-c2", "--mem", "600MB")
        early = inside(daemon, owner, {"command": holding(170, tmp_path, "early")})
        eventually((tmp_path / "early").exists)
        honest = inside(daemon, owner, {"command": holding(450, tmp_path), "memory": "480MB"})
        assert "its 600 MiB" in killed(daemon, early)
        eventually((tmp_path / "held").exists)
        assert "its 600 MiB" in killed(daemon, inside(daemon, owner, shell(filling(170))))
        finish(daemon, honest)


def test_a_rush_of_jobs_stays_in_its_instance(within, tmp_path):
    with Daemon(tmp_path, [], prefix=within(2048)) as daemon:
        script = "skerry run --cc 1-200 cat /proc/self/cgroup; cat /proc/self/cgroup"
        shown = daemon.stdout(daemon.wait(batch(daemon, script, "-c2", "--mem", "512MB")))
        places = [line.rpartition("/job-")[0] for line in shown.split() if "/instance-" in line]
        assert (len(places), len(set(places))) == (201, 1)


def test_nodes_divide_the_memory_that_they_share_and_it_changes_hands_only_when_free(
    within, tmp_path
):
    def memory():
        return [node["memory"] // MIB for node in daemon.resources()["nodes"][1:]]

    with fleet_in(tmp_path, "--head") as fleet:
        daemon, shared = fleet.daemon, within(2048)
        one, other = (["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[-2:])
        fleet.join(["n1"], prefix=[*shared, *one])
        large = daemon.submit(shell("sleep 100", memory="1536MB"))
        (second,) = fleet.join(["n2"], prefix=[*shared, *other])
        assert memory() == [1024, 512]
        waiting = daemon.job(daemon.submit(shell("true", memory="1GB")))
        assert waiting["state"] == "SCHED"

        daemon.cancel(large)
        assert daemon.wait(waiting)["result"] == "COMPLETED"
        eventually(lambda: memory() == [1024, 1024])
        assert "1 GB of its memory is left to n1, on the same machine" in second.node()["warnings"]
        whole = daemon.cli("submit", "-N1", "--exclusive", "true").stdout.strip()
        assert daemon.wait(whole)["placement"][0]["memory"] == 1024 * MIB

        too_large = daemon.job(daemon.submit(shell("true", memory="1536MB")))
        assert too_large["reason"]["code"] == "resources_unavailable"
        assert "1 GB of its memory is left to n" in too_large["reason"]["message"]
        second.stop()
        assert daemon.wait(too_large)["result"] == "COMPLETED"


def test_a_node_with_a_limit_of_its_own_leaves_the_rest_to_its_neighbour(within, tmp_path):
    with fleet_in(tmp_path) as fleet:
        (alone,) = fleet.daemon.resources()["nodes"]
        fleet.join(["n1"], prefix=within(512))
        offered = [node["memory"] for node in fleet.daemon.resources()["nodes"]]
        assert offered == [alone["memory"] - 512 * MIB, 512 * MIB]


def test_an_instance_is_held_to_its_memory_on_each_node(within, tmp_path):
    with fleet_in(tmp_path, "--head") as fleet:
        daemon = fleet.daemon
        fleet.join(["n1", "n2"], prefix=within(2048))
        owner = batch(daemon, shlex.join(holding(60, tmp_path)), "-N2", "-n2", "--mem", "120MB")
        eventually((tmp_path / "held").exists)
        first, second = (entry["node"] for entry in daemon.job(owner)["placement"])

        def on(node, mebibytes):
            options = "--instance", owner, "--requires", f"host:{node}"
            return daemon.cli("submit", *options, *filling(mebibytes).split()).stdout.strip()

        assert daemon.wait(on(second, 80))["result"] == "COMPLETED"
        for node, mebibytes in (first, 80), (second, 140):
            assert "needed more than its 120 MiB" in killed(daemon, on(node, mebibytes))
        assert daemon.job(owner)["state"] == "RUN"
