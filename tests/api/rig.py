"""What tests do to a daemon and a terminal."""

import os
import pty
import select
import signal
import subprocess
import termios
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MIG_CLUSTER = f"--config={Path(__file__).with_name('mig-cluster.toml')}"


def hold(daemon, name, *, urgency=16, **amounts):
    """A job that keeps its resources for the rest of the test."""
    return daemon.submit({"command": [name], "duration": "1h", **amounts}, urgency=urgency)["id"]


def token(daemon, role):
    made = daemon.http.post("/v1/tokens", json={"user": "nobody", "role": role}).json()
    return {"Authorization": f"Bearer {made['token']}"}


def scrape(daemon):
    """By the name without `skerry_`, and the values of the labels in the order of their names."""
    return {
        (sample.name.removeprefix("skerry_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in text_string_to_metric_families(daemon.get("/metrics").text)
        for sample in family.samples
    }


class Terminal:
    def __init__(self, fd):
        self._fd, self._shown = fd, b""

    @property
    def shown(self):
        return self._shown.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        self._shown = b""
        os.write(self._fd, keys.encode())

    def until(self, text=None):
        """Reads until that is shown or, with no text, until the program has ended."""
        deadline = time.monotonic() + 30
        while text is None or text not in self.shown:
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self._fd], [], [], left)[0], f"no {text!r} in {self.shown!r}"
            try:
                self._shown += os.read(self._fd, 65536)
            except OSError:
                assert text is None, f"it ended with no {text!r} in {self.shown!r}"
                break
        return self.shown


@contextmanager
def terminal(command, env, columns=80, cwd=None):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    plain = {k: v for k, v in env.items() if k not in ("COLUMNS", "LINES", "LC_ALL", "NO_COLOR")}
    process = subprocess.Popen(
        ["setsid", "--ctty", *map(str, command)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=plain | {"TERM": "xterm", "LANG": "C.UTF-8"},
        cwd=cwd,
    )
    os.close(theirs)
    try:
        yield Terminal(ours)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(ours)
