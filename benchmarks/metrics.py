"""A scrape of 4,608 half-full nodes and 100,000 waiting jobs: python -m benchmarks.metrics

The floor is a request for /healthz, and the peer one for the whole listing of resources.
"""

from functools import partial

from benchmarks.rig import GPU_NODE, serving
from benchmarks.rounds import milliseconds
from skerry.jobspec.builder import build

NODES, WAITING, CALL = 4608, 100_000, 10_000


def main() -> None:
    with serving("--exec", "none", "--topology", GPU_NODE, "--nodes", NODES) as daemon:
        daemon.submit_copies(build(["true"], cores=20, gpus=2, duration=3600), NODES)
        for _ in range(WAITING // CALL):
            daemon.submit_copies(build(["true"], nodes=NODES, duration=3600), CALL)
        for path, times in ("/healthz", 21), ("/v1/resources", 3), ("/metrics", 21):
            print(f"{path:14} {milliseconds(partial(daemon.read, path), times):8.1f} ms")


if __name__ == "__main__":
    main()
