"""The examples, run side by side where their daemon is a nested instance."""

import shutil

from tests import needs
from tests.api.adapters.user import study
from tests.daemon import EXAMPLES

ALL_AT_ONCE = """\
    #!/bin/bash -e
    maestro run -y -fg -s 1 -o out study.yaml & tools=$!
    snakemake --executor skerry --jobs 2 --scheduler greedy results/300.txt & tools+=" $!"
    python dask_cluster.py >dask.txt & tools+=" $!"
    python psij_job.py
    for tool in $tools; do wait $tool; done
"""


@needs.maestro
def test_all_tools_share_the_gpus_of_a_batch_job(user):
    shutil.copytree(EXAMPLES / "workflows", user.directory, dirs_exist_ok=True)
    script = user.write("all.sh", ALL_AT_ONCE)
    (user.directory / "systems").mkdir()
    user.write("systems/300.txt", "a system")  # spares Snakemake a job
    user.env["DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD"] = "fork"  # and Dask two imports

    batch = user.run("skerry", "batch", "-N1", "--output", "log", script).strip()

    assert user.daemon.cli("wait", batch).returncode == 0, user.read("log")
    names = {job["name"] for job in user.jobs() if job["instance"] == batch}
    assert names >= {"simulate_T.300", "simulate", "dask-worker", "sh"}
    assert [job["id"] for job in user.jobs() if job["instance"] is None] == [batch]
    assert len({line.split()[-1] for line in user.read("dask.txt").splitlines()}) == 2
    assert user.read("results/300.txt").startswith("a system on GPU ")
    assert len(set(user.read("out/simulate/T.310/result.txt").splitlines())) == 2
    assert len({line.split()[-1] for line in user.read("gpus.txt").splitlines()}) == 2


RETRIES = """\
    #!/bin/bash -e
    maestro run -y -fg -s 1 -o out study.yaml & tools=$!
    snakemake --executor skerry --jobs 1 --scheduler greedy --retries 1 & tools+=" $!"
    python lose_a_worker.py
    for tool in $tools; do wait $tool; done
    skerry wait --all  # would count failures that were only reaped
"""
FAILS_ONCE = """
    rule flaky:
        output: "made"
        shell: "test -e tried && touch made || (touch tried; false)"
"""
LOSE_A_WORKER = """
    import time
    from skerry.api.adapters.dask import SkerryCluster

    with SkerryCluster(1, cores=1, memory="1GB", job_script_prologue=["exit 1"]) as cluster:
        while not any(job.has_ended for job in cluster.workers.values()):
            time.sleep(0.05)
"""


@needs.maestro
def test_failures_that_a_tool_makes_up_for_do_not_fail_its_batch_job(user):
    slow = {"cmd": "sleep 100", "restart": "true", "procs": 1, "walltime": "2s"}
    study(user, {"slow": slow})
    user.write("Snakefile", FAILS_ONCE)
    user.write("lose_a_worker.py", LOSE_A_WORKER)

    batch = user.run("skerry", "batch", "-N1", "--output=log", user.write("all.sh", RETRIES))

    waited = user.daemon.cli("wait", batch.strip())
    assert waited.returncode == 0, waited.stderr + user.read("log")
    failed = {job["name"] for job in user.jobs() if job["result"] != "COMPLETED"}
    assert failed == {"slow", "flaky", "dask-worker"}
