"""Requests, and exits, that bear on very many jobs."""

from collections.abc import Iterator

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, serving

_JOBS = 100_000


def dependants(python: str) -> Iterator[str]:
    """100,000 jobs that depend on one, which is canceled."""
    with serving("--topology", GPU_NODE, "--exec", "none", python=python) as daemon:
        root = daemon.submit("?urgency=0")
        with metered(daemon) as cost:
            daemon.submit_copies({"command": ["true"], "dependencies": [f"afterok:{root}"]}, _JOBS)
            settle(daemon)
        yield f"submitted: {cost}"
        with metered(daemon) as cost:
            for number in range(20):
                daemon.submit("?urgency=0", name=f"s{number}", dependencies=["singleton"])
        yield f"singletons meanwhile: {cost.each(20)}"
        with metered(daemon) as cost:
            daemon.call("POST", f"/v1/jobs/{root}/cancel")
            settle(daemon)
        yield f"canceled: {cost}"


WORK = (dependants,)
