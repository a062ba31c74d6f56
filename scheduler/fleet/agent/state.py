"""An agent's state directory: who it is, whom it serves, and which parts it has given up."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.protocol import Timeouts
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.events import PartKey


def default_path(name: str) -> Path:
    return state_dir.default_path().with_name("skerry-agents") / f"node-{name}"


@contextmanager
def locked(state: Path) -> Iterator[None]:
    if (state / state_dir.DATABASE).exists():
        raise SkerryError(f"{state} is a daemon's state directory; choose another --state")
    with (state / "agent.lock").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "stop it, or choose another --name or --state"
            raise SkerryError(f"another agent is using {state}; {advice}") from None
        yield


class AgentState(msgspec.Struct):
    """The file agent.json."""

    identity: str
    served: str | None = None  # the daemon
    timeouts: Timeouts = msgspec.field(default_factory=Timeouts, name="terms")  # of that daemon
    given_up: list[PartKey] = []
    version: int = 1


class StateFile:
    """Holds the `state`. An unreadable file is begun anew, and no part is then started again."""

    def __init__(self, directory: Path) -> None:
        self._path, self._is_saved = directory / "agent.json", True
        try:
            self.state = msgspec.json.decode(self._path.read_bytes(), type=AgentState)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            self.state = AgentState(secrets.token_hex(12))
            self.save()

    def keep(self) -> None:
        """Save the state again if it has been cleaned away, or the disk was full."""
        with suppress(OSError):
            if not (self._is_saved and self._path.exists()):
                self.save()

    def save(self) -> None:
        """Save the state if it can. The shepherd will say what is wrong with the disk."""
        draft, self._is_saved = self._path.with_suffix(".new"), False
        with suppress(OSError):
            draft.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(self.state))
            draft.replace(self._path)
            self._is_saved = True
