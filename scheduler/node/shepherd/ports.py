"""The TCP ports of a job.

The node of task 0 picks them. A task may bind its port late or never, so each is claimed by an
abstract Unix socket that is named after it. Such names have the scope of ports, the network
namespace, and so hold against every other shepherd. The kernel frees them with their holder.

The job's other nodes learn the numbers at a barrier, before any task starts.
"""

import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .failure import LaunchError
from .limits import out_of_the_way
from .protocol import PORT_ROUNDS, PortsPlan, TaskPlan, port_stand_in

# Above the last that browsers refuse, and below those that launch/pmi.py gives to PyTorch.
_PORTS = range(10240, 20000)
_EPHEMERAL = Path("/proc/sys/net/ipv4/ip_local_port_range")
_EXCHANGE, _RELEASE = PORT_ROUNDS

ReachBarrier = Callable[[int, dict[str, str], int], None]  # round, pairs and parties


class Ports:
    """One part's ports, which it holds until `close`."""

    def __init__(self, plan: PortsPlan) -> None:
        self.picked: dict[str, int] = {}  # here, by name
        self._plan = plan
        self._numbers: dict[str, str] = {}  # wherever they were picked
        self._claims: list[int] = []
        self._round: int | None = None  # at which it waits

    def pick(self) -> None:
        """Claim the ports, if they are this node's to pick and it has not."""
        if not self._plan["picks"] or self.picked:
            return
        free = filter(self._claim, _candidates())
        self.picked = dict(zip(self._plan["names"], free, strict=False))
        if len(self.picked) < len(self._plan["names"]):
            raise LaunchError(f"too few TCP ports from {_PORTS[0]} to {_PORTS[-1]} are free")
        self._numbers = {name: str(port) for name, port in self.picked.items()}

    def share(self, reach: ReachBarrier, then: Callable[[], None]) -> None:
        """Go to the barrier, and call `then` once every node knows the numbers."""
        self.pick()
        self._reach, self._then = reach, then
        self._wait_at(_EXCHANGE)

    def pass_barrier(self, number: int, pairs: dict[str, str]) -> None:
        if number == self._round == _EXCHANGE:
            self._numbers = pairs
            self._wait_at(_RELEASE)
        elif number == self._round:
            self._round = None
            self._then()

    def fill_in(self, tasks: list[TaskPlan]) -> None:
        """Put the numbers in place of their stand-ins, in the tasks' variables."""
        for task in tasks:
            for name, number in self._numbers.items():
                stand_in, variables = port_stand_in(name), task["variables"].items()
                task["variables"] = {key: text.replace(stand_in, number) for key, text in variables}

    def close(self) -> None:
        self._round = None
        while self._claims:
            os.close(self._claims.pop())

    def _wait_at(self, number: int) -> None:
        self._round = number
        self._reach(number, self._numbers, self._plan["parties"])

    def _claim(self, port: int) -> bool:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0skerry-port-{port}")
                _try_binding(port)
            except OSError as error:
                if error.errno in (errno.EADDRINUSE, errno.EACCES):
                    return False
                raise
            self._claims.append(out_of_the_way(claim.detach()))
        return True


def _candidates() -> Iterator[int]:
    """Yield the ports from a random one on, so that a job seldom gets the visitors of the last.

    Those that the kernel may give to any outgoing connection come only at the end.
    """
    low = high = 0
    with suppress(OSError, ValueError):
        low, high = map(int, _EPHEMERAL.read_text().split())
    start = int.from_bytes(os.urandom(4)) % len(_PORTS)
    for is_ephemeral in False, True:
        for ports in _PORTS[start:], _PORTS[:start]:
            yield from (port for port in ports if (low <= port <= high) == is_ephemeral)


def _try_binding(port: int) -> None:
    """Raise OSError if the port is taken at any address, even by a connection that lingers."""
    for family in socket.AF_INET, socket.AF_INET6:
        try:
            with socket.socket(family) as trial:
                trial.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
