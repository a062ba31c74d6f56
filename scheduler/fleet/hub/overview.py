"""What the nodes say of themselves, beyond the hardware that the core knows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from skerry.scheduler.model.views.nodes import Enforcement


class NodeFacts(NamedTuple):
    """How one machine runs jobs."""

    rehearsal: bool
    enforcement: Enforcement  # empty until its agent has first joined
    warnings: Sequence[str]
    is_connected: bool = True


class Overview(NamedTuple):
    """How all machines run jobs."""

    own: NodeFacts  # the daemon's
    agents: Mapping[int, NodeFacts] | None  # by rank; None if the daemon takes no agents
    warnings: Iterable[str]  # about no one node
