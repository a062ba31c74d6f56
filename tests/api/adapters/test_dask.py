"""Clusters run by the real dask-jobqueue."""

import json
import socket
import ssl
import textwrap
from contextlib import suppress
from urllib.parse import urlsplit

from tests.api.adapters.user import AWKWARD
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import FakeDriver, gpu

PRELUDE = """
import json, os, time
from distributed import Client, Worker
from skerry.api import SkerryError
from skerry.api.adapters.dask import SkerryCluster

LOCAL = {"scheduler_options": {"host": "127.0.0.1", "dashboard_address": None, "dashboard": False}}

def tell(value):
    print("told", json.dumps(value), flush=True)
"""


def start(user, text):
    return user.start("python", user.write("program.py", PRELUDE + textwrap.dedent(text)))


def told(process):
    said = []
    for line in process.stdout:
        if line.startswith("told "):
            return json.loads(line.removeprefix("told "))
        said.append(line)
    raise AssertionError("".join(said))


def go_on(process):
    print(file=process.stdin, flush=True)


def test_each_worker_has_its_own_gpu_as_the_cluster_grows_and_shrinks_across_a_restart(user):
    text = f"""
        def describe(dask_worker):
            gpu = os.environ["SKERRY_NODE"], os.environ["CUDA_VISIBLE_DEVICES"]
            return dask_worker.name, gpu, dask_worker.state.nthreads, dask_worker.local_directory

        with SkerryCluster(
            name={AWKWARD!r}, cores=6, memory="4GiB", gpus=2, gpu_model="A100", walltime="00:10:00",
            nanny=False, local_directory="$HOME/spill here", log_directory="logs",
            queue="special", **LOCAL,
        ) as cluster, Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            tell(client.submit(sum, [1, 2], resources={{"GPU": 1}}).result())
            input()
            cluster.scale(4)
            tell(client.submit(sum, [3, 4]).result())
            client.wait_for_workers(4)
            tell([sorted(cluster.plan), sorted(client.run(describe).values())])
            held = [client.scatter(n, workers=[each]) for n, each in enumerate(client.nthreads())]
            cluster.scale(2)
            while len(client.nthreads()) > 2:
                time.sleep(0.05)
            tell(client.gather(held))
            input()
    """
    process = start(user, text)
    assert told(process) == 3
    user.daemon.stop(kill=True)
    go_on(process)
    assert told(process) == 7
    user.daemon.start()

    plan, workers = told(process)
    names, gpus, threads, directories = zip(*workers, strict=True)
    jobs = user.jobs()
    granted = [[p["node"], str(g["id"])] for j in jobs for p in j["placement"] for g in p["gpus"]]
    assert sorted(gpus) == sorted(granted) and len(granted) == 4
    assert list(names) == plan == [f"{AWKWARD}-{job}-{rank}" for job in (0, 1) for rank in (0, 1)]
    assert threads == (3,) * 4
    assert all(each.startswith(f"{user.directory}/spill here/") for each in directories)
    assert user.amounts(jobs[0]) == {"node": 1, "slot": 2, "core": 3, "gpu": 1, "memory": "2GB"}
    assert (user.system(jobs[0])["duration"], user.system(jobs[0])["gpu"]["model"]) == (600, "A100")
    assert jobs[0]["queue"] == "special"
    assert "Registered to" in user.read(f"logs/dask-worker-{jobs[0]['id']}.log")

    assert told(process) == [0, 1, 2, 3]
    eventually(lambda: sorted(job["state"] for job in user.jobs()) == ["INACTIVE", "RUN"])
    go_on(process)
    user.finish(process)
    user.sees("dask-worker", "state", ["INACTIVE"] * 2)


def test_scaling_keeps_a_job_for_the_sake_of_one_of_its_workers_and_adapt_replaces_it(user):
    text = """
        def rounds(adaptive, count):
            for _ in range(count):
                cluster.sync(adaptive.adapt)

        with SkerryCluster(
            name="c", cores=2, memory="1GB", gpus=2, job_script_prologue=["sleep 100"], **LOCAL
        ) as cluster:
            adaptive = cluster.adapt(minimum=1, interval="1h")
            rounds(adaptive, 10)
            # In place of the job's own, which take seconds to start.
            async def start_worker():
                return await Worker(cluster.scheduler_address, name="c-0-0", dashboard_address=None)
            worker = cluster.sync(start_worker)
            while not cluster.observed:
                time.sleep(0.01)
            rounds(adaptive, 10)

            async def grow_and_shrink(size):  # in one turn of the loop, so nothing is submitted
                cluster.scale(jobs=20)
                cluster.scale(**size)
                return sorted(cluster.plan)

            for size in {"jobs": 1}, {"n": 1}, {"cores": 2}, {"memory": "1GB"}:
                assert cluster.sync(grow_and_shrink, size) == ["c-0-0", "c-0-1"]
            cluster.sync(worker.close)
            tell(first := cluster.workers["c-0"].job_id)
            while cluster.workers["c-0"].job_id == first:
                rounds(adaptive, 1)
                time.sleep(0.05)
    """
    process = start(user, text)
    first = told(process)
    assert [(job["id"], job["state"]) for job in user.jobs()] == [(first, "RUN")]

    user.daemon.cancel(first)

    user.finish(process)
    assert len(user.jobs()) == 2


def test_only_the_clusters_own_program_and_jobs_get_in(user):
    text = """
        import socket
        from distributed import worker_client

        def from_a_task():
            with worker_client() as inner:
                return inner.submit(sum, [1, 2]).result()

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        named = LOCAL["scheduler_options"] | {"port": port, "contact_address": f"localhost:{port}"}
        with SkerryCluster(1, cores=1, memory="1GB", scheduler_options=named) as cluster:
            with Client(cluster.scheduler_address) as client:
                tell(client.submit(from_a_task).result())
                tell([cluster.scheduler_address, *client.nthreads()])
                input()
        with SkerryCluster(cores=1, memory="1GB", security=False, **LOCAL) as cluster:
            tell(cluster.scheduler_address)
    """
    process = start(user, text)
    assert told(process) == 3

    without_key = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    without_key.check_hostname, without_key.verify_mode = False, ssl.CERT_NONE
    scheduler, worker = map(urlsplit, told(process))
    for address in scheduler, worker:
        assert address.scheme == "tls"
        plain = socket.create_connection((address.hostname, address.port), 30)
        with suppress(ssl.SSLError, ConnectionError), without_key.wrap_socket(plain) as connection:
            assert connection.recv(1) == b""  # Dask greets whoever it lets in.
    assert not list(user.directory.glob("*.worker.key.*"))
    go_on(process)
    assert told(process).startswith("tcp://")
    user.finish(process)


def test_a_refusal_or_failure_says_why_and_no_job_outlives_the_program(user):
    text = """
        odd = {"gpus": 3, "processes": 2}
        for options in {"gpus": 5}, {"mig": "1g.10gb"}, odd, {"gpu_model": "A100"}:
            try:
                SkerryCluster(cores=8, memory="8GB", **options, **LOCAL)
            except (SkerryError, ValueError) as error:
                tell(str(error))
        SkerryCluster(1, cores=1, memory="1GB", job_script_prologue=["exit 7"], **LOCAL)
        never_closed = SkerryCluster(
            3, cores=40, processes=1, memory="1GB", job_name="idle",
            job_script_prologue=["sleep 100"], **LOCAL,
        )
        input()
    """
    # As in a job without GPUs on a machine with some, where Dask's own monitor fails.
    driver = FakeDriver(user.directory)
    driver.set([gpu(0)])
    user.env |= driver.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    process = start(user, text)
    assert "needs 5 GPUs" in told(process)
    assert "1g.10gb" in told(process)
    assert "must divide the GPUs" in told(process)
    assert "say how many" in told(process)

    unsaid = {"failed: ", "waits: needs 40 cores"}
    for line in process.stdout:
        if not (unsaid := {words for words in unsaid if words not in line}):
            break
    assert not unsaid
    user.sees("idle", "name", ["idle"] * 3)
    environment = user.system(user.jobs("idle")[0])["environment"]
    assert environment["DASK_DISTRIBUTED__DIAGNOSTICS__NVML"] == "False"
    go_on(process)
    assert "Traceback" not in user.finish(process)
    user.sees("idle", "result", ["CANCELED"] * 3)
