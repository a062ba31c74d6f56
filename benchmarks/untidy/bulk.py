"""Bulk requests in which every jobspec differs."""

from collections.abc import Iterator

from benchmarks.meter import metered, settle
from benchmarks.rig import GPU_NODE, serving


def listed(python: str) -> Iterator[str]:
    """Distinct jobspecs in one request: the memory while they wait, and once they are canceled."""
    for count in 10_000, 100_000:
        with serving("--topology", GPU_NODE, "--exec", "none", python=python) as daemon:
            daemon.submit(nodes=1, duration="1d")
            idle = daemon.megabytes()
            jobs = [{"command": ["simulate", str(n)], "name": f"sweep-{n}"} for n in range(count)]
            with metered(daemon) as cost:
                ids = daemon.submit_all(jobs)
                settle(daemon)
            peak, waiting = daemon.peak_megabytes(), daemon.megabytes()
            daemon.call("POST", "/v1/jobs/cancel", {"ids": ids})
            settle(daemon)
            yield (
                f"{count:,}: {cost}; {idle:.0f} MB before, {peak:.0f} at most, {waiting:.0f} while "
                f"they wait, and {daemon.megabytes():.0f} afterwards"
            )


WORK = (listed,)
