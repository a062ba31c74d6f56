"""How a daemon is set up."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skerry.scheduler import state_dir
from skerry.scheduler.survey import Source


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, int] = ("127.0.0.1", 8750)
    allow_plain_http: bool = False
    open_resources: bool | None = None
    state: Path = field(default_factory=state_dir.default_path)
    topology: Path | None = None
    nodes: int | None = None
    exec: str = "real"
    reserve_cpus: Collection[int] = ()
    use_isolated: bool = False
    match_policy: str = "pack"
    queue_policy: str = "easy"
    mig_as_gpu: bool = False
    containment: str = "auto"

    config: Path = field(default_factory=Path)
    cluster_tables: Mapping[str, Any] = field(default_factory=dict)  # from the config file

    @property
    def source(self) -> Source:
        usable = self.reserve_cpus, self.use_isolated
        return Source(self.topology, self.nodes, *usable, self.cluster_tables, self.config)
