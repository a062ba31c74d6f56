"""Containment as a user of the daemon meets it."""

import subprocess

from tests import needs
from tests.daemon import GPU_NODE, SKERRY
from tests.scheduler.node.rig import require
from tests.scheduler.node.trial import WIDEN, filling

KINDS = "cpus", "memory", "gpus"
# As in a container that was given no cgroups.
WITHOUT_CGROUPS = [
    *("unshare", "--mount", "--propagation=private"),
    *("sh", "-c", 'umount -a -t cgroup,cgroup2; exec "$@"', "sh"),
]


def shell(line, **fields):
    return {"command": ["sh", "-c", line], **fields}


def enforcement(daemon):
    stated = daemon.resources()["enforcement"]
    return [(stated[kind]["enforced"], stated[kind]["how"]) for kind in KINDS]


def test_by_default_a_job_is_held_to_its_cores_and_its_memory(serve):
    needs.root()
    daemon = serve()
    require(daemon.resources()["enforcement"], "memory")
    (cpusets, _), (_, how), _ = enforcement(daemon)
    assert how in ("cgroup v1 memory", "cgroup v2 memory")

    widened = daemon.wait(daemon.submit(shell(WIDEN)))
    assert (daemon.stdout(widened).strip() == widened["placement"][0]["cpus"]) == cpusets

    hungry = daemon.wait(daemon.submit(shell(filling(100), memory="64MB")))
    assert (hungry["result"], hungry["reason"]["code"]) == ("FAILED", "oom")
    assert "of the 64 MiB that it asked for" in hungry["reason"]["message"]
    assert hungry["usage"]["peak_memory"] >= 60 << 20

    daemon.restart("--containment", "off")
    assert enforcement(daemon) == [(False, "containment is off")] * 3
    daemon.run(shell(filling(100), memory="64MB"))


def test_a_rehearsal_is_not_contained(serve):
    daemon = serve("--topology", GPU_NODE)
    assert enforcement(daemon) == [(False, "a rehearsal is not contained")] * 3
    daemon.run(shell(filling(100), memory="64MB"))


def test_without_cgroups_jobs_run_unless_containment_is_required(serve):
    needs.root()
    daemon = serve(prefix=WITHOUT_CGROUPS)
    assert enforcement(daemon)[:2] == [
        (False, "no cgroup with cpuset is mounted"),
        (False, "no cgroup with memory is mounted"),
    ]
    assert daemon.run(shell("echo ran", memory="64MB")) == "ran\n"

    daemon.stop()
    options = ["--state", daemon.state, "--listen", "127.0.0.1:0", "--containment", "required"]
    command = [*WITHOUT_CGROUPS, *SKERRY, "serve", *options]
    refused = subprocess.run(command, env=daemon.env, capture_output=True, text=True, check=False)
    assert refused.returncode == 1
    assert "containment is required, but is not possible for cpus: no cgroup" in refused.stderr
    assert "Traceback" not in refused.stderr
