"""Alibaba's GPU cluster of 2023 and its tasks, as in Weng and others, USENIX ATC 2023.

The two files are those of `cluster-trace-gpu-v2023/csv` in github.com/alibaba/clusterdata. They are
read from the folder that $ALIBABA_TRACE names.
"""

import csv
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.rig import Daemon, scratch, serving
from skerry.jobspec.builder import build

FOLDER = Path(os.environ.get("ALIBABA_TRACE", Path(__file__).parents[2] / "shared/data/traces"))
_GPU_MEGABYTES = 16_000  # A share is a fraction of any GPU, so all have one size.


class Task(NamedTuple):
    cores: int  # rounded up, since Skerry grants whole ones
    mebibytes: int
    gpus: int
    thousandths: int  # of each GPU
    model: str | None = None

    @property
    def gpu_total(self) -> float:
        return self.gpus * self.thousandths / 1000

    def job(self) -> dict[str, Any]:
        job: dict[str, Any] = {"command": ["true"], "cores": self.cores, "duration": 86_400}
        job |= {"memory": f"{self.mebibytes}MiB"} if self.mebibytes else {}
        if self.gpus and self.thousandths < 1000:
            job["gpu_memory"] = f"{self.thousandths * _GPU_MEGABYTES // 1000}MB"
        elif self.gpus:
            job["gpus"] = self.gpus
        # The short form has no key for a model.
        return build(job.pop("command"), **job, gpu_model=self.model) if self.model else job


class Machine(NamedTuple):
    name: str
    cores: int
    mebibytes: int
    gpus: int
    model: str


def _rows(name: str) -> list[dict[str, str]]:
    with (FOLDER / name).open(newline="") as file:
        return list(csv.DictReader(file))


@cache
def machines() -> list[Machine]:
    return [
        Machine(
            row["sn"],
            int(row["cpu_milli"]) // 1000,
            int(row["memory_mib"]),
            int(row["gpu"]),
            row["model"],
        )
        for row in _rows("openb_node_list_gpu_node.csv")
    ]


def gpu_count() -> int:
    return sum(machine.gpus for machine in machines())


def tasks() -> list[Task]:
    return [
        Task(
            max(ceil(int(row["cpu_milli"]) / 1000), 1),
            int(row["memory_mib"]),
            int(row["num_gpu"]),
            int(row["gpu_milli"]),
        )
        for row in _rows("openb_pod_list_default.csv")
    ]


def arrivals(mix: Sequence[Task], seed: int, load: float = 1.3) -> list[Task]:
    """Shuffle the tasks, and add random copies until they ask for that fraction of the GPUs."""
    rng, wanted = random.Random(seed), load * gpu_count()
    shuffled, chosen, asked = rng.sample(mix, len(mix)), list[Task](), 0.0
    while asked < wanted:
        chosen.append(shuffled[len(chosen)] if len(chosen) < len(mix) else rng.choice(mix))
        asked += chosen[-1].gpu_total
    return chosen


def config() -> str:
    return "".join(
        f'[[node]]\nhosts = "{name}"\ncores = {cores}\n'
        f'memory = "{mebibytes}MiB"\ngpus = {gpus}\n'
        f'gpu-model = "{model}"\ngpu-memory = "{_GPU_MEGABYTES}MB"\n'
        for name, cores, mebibytes, gpus, model in machines()
    )


@contextmanager
def cluster(python: str) -> Iterator[Daemon]:
    with scratch() as directory:
        (path := directory / "cluster.toml").write_text(config())
        with serving("--config", path, "--exec", "none", python=python) as daemon:
            yield daemon
