"""A scrape of 4,608 half-full nodes and 100,000 waiting jobs: python -m benchmarks.metrics

The floor is a request for /healthz, and the peer one for the whole listing of resources.
"""

import statistics
import time

from benchmarks.rig import GPU_NODE, TOKEN, Daemon, serving
from skerry.jobspec.build import build

NODES, WAITING, CALL = 4608, 100_000, 10_000


def milliseconds(daemon: Daemon, path: str, times: int) -> float:
    connection, taken = daemon.connect(), []
    for _ in range(times):
        start = time.perf_counter()
        connection.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        assert response.read() and response.status == 200, path
        taken.append(time.perf_counter() - start)
    connection.close()
    return 1000 * statistics.median(taken)


def main() -> None:
    with serving("--exec", "none", "--topology", GPU_NODE, "--nodes", NODES) as daemon:
        daemon.submit_copies(build(["true"], cores=20, gpus=2, duration=3600), NODES)
        for _ in range(WAITING // CALL):
            daemon.submit_copies(build(["true"], nodes=NODES, duration=3600), CALL)
        for path, times in ("/healthz", 21), ("/v1/resources", 3), ("/metrics", 21):
            print(f"{path:14} {milliseconds(daemon, path, times):8.1f} ms")


if __name__ == "__main__":
    main()
