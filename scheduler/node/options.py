"""How a node is set up."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from skerry.scheduler.model.parts import Containment


@dataclass(frozen=True)
class NodeOptions:
    """How a machine is discovered and runs jobs, under a daemon or an agent."""

    name: str | None = None  # instead of the host name
    topology: Path | None = None
    reserve_cpus: Collection[int] = ()
    use_isolated: bool = False
    memory: int | None = None  # the most to offer, in bytes
    containment: Containment = "auto"
    mps: bool = False
    ignore_xids: Collection[int] = ()


@dataclass(frozen=True)
class AgentOptions(NodeOptions):
    """The options of `skerry agent`."""

    join: Sequence[tuple[str, int]] = ()  # the daemon's addresses, which are tried in turn
    state: Path | None = None  # by default its own, by name
    properties: Collection[str] = ()
    leave: bool = False  # whether the node leaves for good when the agent is stopped or lost
