"""A real `skerry start`, whose command waits while the test talks to its instance."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx

from tests.daemon import SKERRY, Daemon, eventually

# It exits with the code that it reads.
COMMAND = (
    "sh",
    "-c",
    "FIRST_RANK=$PPID env -0 > env.new && mv env.new env && read code && exit $code",
)
SLEEP = {"command": ["sleep", "1000"]}


class Started(Daemon):
    """Its home, temporary files and sockets are all in one directory, to be checked afterwards."""

    def __init__(self, *options, launcher=(), command=COMMAND, env=None, **how):
        self.directory = Path(tempfile.mkdtemp(prefix="skerry-"))  # short, for sockets
        self.env = environment(self.directory) | (env or {})
        self.command = SKERRY
        self.http = None
        how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **how}
        # Under nohup or a script's &, signals that the tests send would be ignored.
        words = ["env", "--default-signal", *launcher, *SKERRY, "start", *options, "--", *command]
        with (self.directory / "serve.log").open("wb") as log:
            how = {"stderr": log, "start_new_session": True, **how}
            self.process = subprocess.Popen(
                list(map(str, words)), env=self.env, cwd=self.directory, **how
            )

    def attach(self):
        """As it says that another shell can."""
        told = self.directory / "env"
        eventually(lambda: told.exists() or self.process.poll() is not None, 90)
        assert told.exists(), self.log
        self.told = dict(entry.split("=", 1) for entry in told.read_text().split("\0")[:-1])
        # A launcher may be slower to pass the output on.
        said = eventually(lambda: re.search(r"export SKERRY_URL=unix:(\S+)\n", self.log))
        transport = httpx.HTTPTransport(uds=said[1])
        self.http = httpx.Client(base_url="http://localhost", transport=transport, timeout=60)
        return self

    def submit(self, jobspec, **params):
        return super().submit({"cwd": str(self.directory), **jobspec}, **params)

    def running(self, jobspec):
        """The job, once each of its tasks runs."""
        script = 'echo "$SKERRY_NODE"; exec sleep 1000'
        job = self.submit({"command": ["sh", "-c", script], **jobspec})
        eventually(lambda: len(self.stdout(job).split()) == jobspec.get("nodes", 1))
        return job

    def nodes(self):
        return {node["name"]: node for node in self.resources()["nodes"]}

    def finish(self, code=None):
        """Its exit code, once nothing is left of it. `code` is for a command that still waits."""
        if code is not None:
            print(code, file=self.process.stdin, flush=True)
        self.process.wait(60)
        self.output = self.process.communicate()[0]
        eventually(lambda: not self.processes())
        assert not [*self.directory.glob("skerry-start-*"), *self.directory.glob("skerry/*")]
        assert not list(self.directory.glob(".cache/skerry/rendezvous/*"))
        assert not re.search("Traceback|internal error|no farewell", self.log), self.log
        return self.process.returncode

    def processes(self):
        """Ranks, reapers, shepherds, jobs and the command: their pids and command lines."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                line = (process / "cmdline").read_text()
                if str(self.directory) in line or (process / "cwd").readlink() == self.directory:
                    found[int(process.name)] = line
        return found

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        if self.http:
            self.http.close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired, ValueError):
            self.process.communicate(timeout=30)
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.directory)


def environment(directory):
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LANG") if name in os.environ}
    return kept | dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(directory))
