"""How a daemon is set up, apart from how it is reached."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skerry.scheduler import state_dir
from skerry.scheduler.node.interface import Containment
from skerry.scheduler.node.output import KEPT_LIMIT
from skerry.scheduler.survey import Source


@dataclass(frozen=True)
class Options:
    state: Path = field(default_factory=state_dir.default_path)
    topology: Path | None = None
    nodes: int | None = None
    exec: str = "real"
    reserve_cpus: Collection[int] = ()
    use_isolated: bool = False
    match_policy: str = "pack"
    queue_policy: str = "easy"
    containment: Containment = "auto"
    mig_as_gpu: bool = False
    mps: bool = False
    use_busy_gpus: bool = False
    ignore_xids: Collection[int] = ()
    max_jobs: int = 1_000_000
    max_output: int = KEPT_LIMIT
    keep_for: float | None = None
    keep_jobs: int | None = None
    ends_at: float | None = None  # when the allocation that the daemon lives in is over
    carries_over: bool = False  # whether its unfinished jobs are kept for the next

    config: Path = field(default_factory=Path)
    cluster_tables: Mapping[str, Any] = field(default_factory=dict)  # from the config file

    @property
    def source(self) -> Source:
        usable = self.reserve_cpus, self.use_isolated
        return Source(self.topology, self.nodes, *usable, self.cluster_tables, self.config)
