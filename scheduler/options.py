"""How a daemon is set up, apart from how it is reached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skerry.scheduler.graph.source import ClusterSource, Machines, find_cluster
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.node.launch.output import KEPT_LIMIT
from skerry.scheduler.node.options import NodeOptions
from skerry.scheduler.queue.rules import DEFAULT_HALF_LIFE, Rules


@dataclass(frozen=True)
class Options(NodeOptions):
    """The options of `skerry serve`, and what `skerry start` adds to them."""

    state: Path = field(default_factory=state_dir.default_path)
    nodes: int | None = None
    exec: str = "real"
    head: bool = False  # whether its own machine is kept from jobs
    agents: tuple[str, int] | None = None  # where they may join
    join_secret: str | None = field(default=None, repr=False)  # else SKERRY_JOIN_TOKEN
    join_token_file: Path | None = None  # comes before both; by default in the state directory
    agent_nodes: Sequence[tuple[str, Inventory]] | None = None  # in place of those on record
    is_divided: bool = False  # whether a launcher has already given each node hardware of its own
    node_timeout: float = 15.0  # seconds of silence until a node is down
    node_grace: float = 45.0  # and from then until its jobs are given up
    match_policy: str = "pack"
    queue_policy: str = "easy"
    rules: Rules = Rules(half_life=DEFAULT_HALF_LIFE)  # noqa: RUF009 (it is immutable)
    mig_as_gpu: bool = False
    use_busy_gpus: bool = False
    max_jobs: int = 1_000_000
    max_output: int = KEPT_LIMIT
    keep_for: float | None = None
    keep_jobs: int | None = None
    ends_at: float | None = None  # when the allocation that the daemon lives in is over
    carries_over: bool = False  # whether its unfinished jobs are kept for the next
    is_private: bool = False  # whether it is there for one command, as under `skerry start`

    config: Path = field(default_factory=Path)
    cluster_tables: Mapping[str, Any] = field(default_factory=dict)  # from the config file

    def find_cluster(self) -> Machines:
        """Discover this machine, or read the nodes that the options describe."""
        return find_cluster(self.source)

    @property
    def source(self) -> ClusterSource:
        return ClusterSource(
            self.topology,
            self.nodes,
            self.reserve_cpus,
            self.use_isolated,
            self.cluster_tables,
            self.config,
            self.name,
            self.memory,
            self.head,
        )
