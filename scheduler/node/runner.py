"""What starts and stops a node's parts: the interface, and the runner of `--exec none`.

A job's attempt has one *part* on each of its nodes. Every part that is launched or adopted is
answered by exactly one `PartEnded`, after any `PartStarted` and `PartFailed`. Reports are repeated
after a reconnection until `forget` is called, so the receiver must ignore repeats.

A *successor* is a part that is to begin on the grant of another, once that has ended. It is either
answered like any other, or by one `PartReturned`, which is never repeated.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from socket import socket

from skerry.scheduler.model import events
from skerry.scheduler.model.events import PartKey, Report
from skerry.scheduler.model.parts import (
    USUAL_HALT,
    Delivery,
    Halt,
    Lines,
    Live,
    Miss,
    NodeLaunch,
    TimeLimit,
    unenforced,
)
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.shepherd.channel import Call, End
from skerry.scheduler.node.shepherd.switchboard import answer, refuse


class Runner:
    """Methods that are not async return at once, and never call `report` themselves.

    The defaults suit a runner that has no processes, and that leaves nothing behind.
    """

    _report: Callable[[Report], None]  # as given to `open`

    def __init__(self) -> None:
        self.strangers: set[PartKey] = set()  # that run here without being on the daemon's record

    @property
    def trouble(self) -> str | None:
        """Why the node can start nothing. It may be shown to anyone."""
        return None

    async def open(self, report: Callable[[Report], None], *, waits: bool = False) -> None:
        """Begin to report. Unless it `waits`, what does not answer is left to be its `trouble`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Leave jobs running."""

    def launch(self, launch: NodeLaunch) -> None:
        raise NotImplementedError

    def hand_over(self, launch: NodeLaunch, after: PartKey) -> None:
        """Take a successor to that part. The shepherd's `PATIENCE` says how late it may begin."""
        self._return(launch.key)

    def recall(self, part: PartKey) -> None:
        """Have a successor returned, or else its first report made, without delay."""

    def reclaim(self, part: PartKey) -> None:
        """Adopt a successor. It is returned if it cannot have begun, and is never started."""
        self._return(part)

    def _return(self, part: PartKey) -> None:
        asyncio.get_running_loop().call_soon(self._report, events.PartReturned(part))

    def inherited(self) -> list[PartKey]:
        """Return the parts that were there when it was opened."""
        return []

    def adopt(self, part: PartKey, launch: NodeLaunch | None, started: float | None) -> None:
        """Take back a part that an earlier daemon or agent committed to.

        A part that certainly never started is started now, given its `launch` and no time at which
        it `started`. No part starts twice; one whose fate is unknown fails as lost.
        """
        raise NotImplementedError

    def spare(self, strangers: Collection[PartKey]) -> None:
        """Let those parts finish as strangers."""

    def adopted(self) -> None:
        """Kill and forget every part that is on record, but has not been adopted."""

    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        """Stop the part, unless it has ended. One that is stopping can only get more time."""
        raise NotImplementedError

    def kill(self, part: PartKey, kind: events.FailureType, note: str) -> None:
        """Fail the part, with no grace."""

    def warn(self, part: PartKey, number: int) -> None:
        """Pass an instance's warning signal on, if the part runs."""

    def set_limit(self, part: PartKey, limit: TimeLimit) -> None:
        """Replace the time limit of the part's launch. Harmless if repeated."""

    async def signal(self, deliveries: Sequence[Delivery]) -> dict[PartKey, Miss]:
        """Make the deliveries, and return why, for each part that has not got its signal."""
        return dict.fromkeys((each.part for each in deliveries), "unrun")

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        """Release the part from a barrier at which all have arrived. `pairs` are what they put."""

    def put_through(self, call: Call, peer: socket) -> None:
        """Lead the socket to a console. If there is none, or none yet, it is only closed."""
        with peer:
            if call.is_for_job:
                answer(peer.fileno(), End())
            else:
                refuse(peer.fileno(), "with --exec none, a job has no processes")

    def forget(self, part: PartKey) -> None:
        """Stop repeating the reports of a part whose end is on disk."""

    def renew_lease(self, until: float) -> None:
        """Let leased parts run until that uptime. They are then frozen, whatever else happens."""

    def clear(self) -> None:
        """End the strangers, and give up on containers that will not go."""

    async def read(self, hostfile: str, uid: int) -> str:
        """Return the file's text, read as that user. Raises SkerryError if it cannot be read."""
        return ""

    async def empty_files(self, uid: int, paths: Sequence[str]) -> None:
        """Empty the files as that user. Faults show at the launch."""

    async def append(self, lines: Lines) -> list[int]:
        """Append the lines, and return the positions of the files that could not be written."""
        return []

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        """Return the running parts of those jobs, or of all; none if no answer comes in time."""
        return {}

    def enforcement(self) -> Enforcement:
        """Return what the kernel holds jobs to. Valid after `open`."""
        return unenforced("nothing is run")


class NullRunner(Runner):
    """Is given no part, since the core itself starts and ends jobs that run no task."""

    async def open(self, report: Callable[[Report], None], *, waits: bool = False) -> None:
        self._report = report
