"""An agent's state directory: who it is, whom it serves, and which parts it has given up."""

import fcntl
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.protocol import Timeouts
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.events import PartKey

_VERSION = 1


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
            raise SkerryError(
                f"another agent is using {state}; stop it, or choose another --name or --state"
            ) from None
        yield


class AgentState:
    """The file agent.json. If it is unreadable it is begun anew, and no part is started again."""

    def __init__(self, state: Path) -> None:
        self._path = state / "agent.json"
        self.identity = secrets.token_hex(12)
        self.served: str | None = None  # the daemon
        self.timeouts = Timeouts()  # of that daemon
        self.given_up: list[PartKey] = []
        self._is_saved = True
        try:
            record = json.loads(self._path.read_bytes())
            self.given_up = [PartKey(*key) for key in record["given_up"]]
            self.timeouts = Timeouts(*record["terms"])
            self.identity, self.served = str(record["identity"]), record["served"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self.save()

    def keep(self) -> None:
        """Saves it again if it has been cleaned away, or the disk was full."""
        with suppress(OSError):
            if not (self._is_saved and self._path.exists()):
                self.save()

    def save(self) -> None:
        """Saves it if it can; its shepherd will say what is wrong with the disk."""
        record = {"identity": self.identity, "served": self.served, "terms": self.timeouts}
        draft = self._path.with_suffix(".new")
        self._is_saved = False
        with suppress(OSError):
            draft.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_text(
                json.dumps({"version": _VERSION, **record, "given_up": self.given_up}), "utf-8"
            )
            draft.replace(self._path)
            self._is_saved = True
