"""The example campaign on 1,000 simulated nodes: python -m benchmarks.campaign

With `--exec none` a job's work ends when its duration is up, however late the daemon notices. A
GPU is idle from then until the next job on it starts, which is after that job's commit.
"""

import argparse
import statistics
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

from benchmarks.rig import GPU_NODE, TOKEN, serving
from examples.campaign.campaign import Campaign, Run, occupancy, runs_of, steady_period
from skerry.api import Client, Job


def idle_milliseconds(runs: list[Run], since: float, until: float) -> list[float]:
    """For every GPU that came free in the period."""
    by_gpu = defaultdict(list)
    for run in runs:
        for gpu in run.gpus:
            by_gpu[gpu].append(run)
    never = Run(until, until, 0, [])
    return [
        1000 * (following.start - run.end)
        for used in by_gpu.values()
        for run, following in pairwise([*used, never])
        if since <= run.end < until
    ]


def share_with_work_waiting(jobs: list[Job], since: float, until: float) -> float:
    simulations = [job for job in jobs if job.name == "simulate"]
    changes = sorted(
        [(job.t_submit, 1) for job in simulations] + [(job.t_run, -1) for job in simulations]
    )
    waiting = accumulate(change for _, change in changes)
    seconds = sum(
        max(0, min(end, until) - max(start, since))
        for ((start, _), (end, _)), count in zip(pairwise(changes), waiting, strict=False)
        if count
    )
    return seconds / (until - since)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4, help="simulations for each GPU")
    parser.add_argument("--seconds", type=float, default=30, help="a simulation's average length")
    args = parser.parse_args()
    with serving("--exec", "none", "--topology", GPU_NODE, "--nodes", args.nodes) as daemon:
        client = Client(f"http://127.0.0.1:{daemon.port}", TOKEN)
        whole = client.resources()
        campaign = Campaign(client, "/", args.seconds, pretend=True)
        jobs = campaign.run(args.rounds * whole.gpus.total, at_once=3 * whole.gpus.total)
        times = Path(f"/proc/{daemon.process.pid}/schedstat").read_text().split()
        ran, waited = (int(nanoseconds) / 1e9 for nanoseconds in times[:2])
    print(f"{len(jobs):,} jobs on {whole.gpus.total:,} GPUs")
    # If the second is not small beside the first, the machine was busy and the delays are its own.
    print(f"the daemon ran {ran:.0f} s, and waited {waited:.0f} s for a CPU")
    runs = runs_of(jobs)
    since, until = steady_period(runs)
    rate = sum(since <= run.start < until for run in runs) / (until - since)
    waiting = share_with_work_waiting(jobs, since, until)
    print(f"measured: {until - since:.0f} s at {rate:.0f} jobs a second")
    print(f"a simulation was waiting for {waiting:.1%} of that time")
    gpus, cores = occupancy(runs, since, until, whole)
    print(f"occupancy: GPUs {gpus:.2%} (target 98%), cores {cores:.1%}")
    idle = idle_milliseconds(runs, since, until)
    cuts = statistics.quantiles(idle, n=100, method="inclusive")
    print(
        f"ms until a freed GPU is reused, of {len(idle):,}: median {cuts[49]:.1f}, "
        f"99th percentile {cuts[98]:.1f} (target 100), longest {max(idle):.1f}"
    )


if __name__ == "__main__":
    main()
