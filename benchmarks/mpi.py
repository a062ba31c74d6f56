"""An MPICH program under Skerry and under mpiexec: python -m benchmarks.mpi"""

import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.rig import GPU_NODE, Daemon, scratch, serving
from benchmarks.rounds import medians, milliseconds, report
from skerry.jobspec.builder import build

SOURCE = Path(__file__).resolve().parent.parent / "tests/system/mpi/ranks.c"
RANKS = min(4, len(os.sched_getaffinity(0)))  # they spin, so each needs a CPU
RUNS = 5


def run(daemon: Daemon, jobspec: object) -> None:
    daemon.wait(daemon.call("POST", "/v1/jobs", jobspec)["id"])


def main() -> None:
    with scratch() as directory, serving("--topology", GPU_NODE, "--nodes", RANKS) as daemon:
        program = str(directory / "ranks")
        subprocess.run(["mpicc", "-o", program, SOURCE], check=True)
        mpiexec = ["mpiexec", "-n", str(RANKS), program]
        together = build([program], tasks=RANKS, nodes=1)
        apart = build([program], tasks=RANKS, nodes=RANKS)
        cases: dict[str, Callable[[], object]] = {
            "mpiexec": lambda: subprocess.run(mpiexec, stdout=subprocess.DEVNULL, check=True),
            "Skerry, one node": lambda: run(daemon, together),
            "Skerry, a rehearsed node each": lambda: run(daemon, apart),
        }
        timed = {name: partial(milliseconds, work, RUNS) for name, work in cases.items()}
        report(f"ms for an all-reduce of {RANKS} ranks, start to end", medians(timed), "mpiexec")


if __name__ == "__main__":
    main()
