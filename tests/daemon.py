"""A real `skerry serve`, with a state and a runtime directory of its own."""

import fcntl
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.needs import ROOT
from tests.preloaded import Preloaded

SKERRY = [sys.executable, "-m", "skerry.api.cli"]
EXAMPLES = ROOT / "examples"
GPU_NODE = EXAMPLES / "topologies" / "gpu-node.xml"  # 40 usable cores of 44, and 4 GPUs


def eventually(condition, timeout=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def free_reserves(state):
    """Gives back the 32 MB that a daemon sets aside on the disk. A run starts over 500 daemons."""
    for name in ("reserve", "reserve.log"):
        with suppress(OSError):
            (state / name).unlink()


class Daemon:
    def __init__(self, directory, options, env=None, command=SKERRY, prefix=()):
        self.directory = directory
        self.state = directory / "state"
        self.options = [str(option) for option in options]
        self.command = command
        self.prefix = list(prefix)  # such as taskset and its arguments
        self.runtime = Path(tempfile.mkdtemp(prefix="skerry-"))  # short, for sockets
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SKERRY_", "XDG_"))}
        self.runtime.chmod(0o711)  # other users' jobs reach a root daemon's socket
        sockets = {"XDG_RUNTIME_DIR": self.runtime, "SKERRY_SHARED_DIR": self.runtime / "shared"}
        self.env = {**inherited, **{k: str(v) for k, v in sockets.items()}, **(env or {})}
        self.port = 0
        self.process = None
        self.http = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self):
        where = ["--state", str(self.state), "--listen", f"127.0.0.1:{self.port}"]
        self.process = self._spawn(["serve", *where, *self.options], self.directory / "serve.log")
        eventually(lambda: "/v1/jobs" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, f"the daemon did not start:\n{self.log}"
        scheme, port = re.search(r"Listening on (https?)://[\d.]+:(\d+)", self.log).groups()
        self.port = int(port)
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.token = self.env.get("SKERRY_TOKEN") or (self.state / "token").read_text().strip()
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=60,
            trust_env=False,
            verify=scheme == "https",
        )
        return self

    def _spawn(self, arguments, log):
        own = (name for name, value in self.env.items() if os.environ.get(name) != value)
        affects_start = any(name.startswith(("PYTHON", "LD_", "LC_", "LANG")) for name in own)
        with log.open("wb") as output:
            if self.command is SKERRY and not self.prefix and not affects_start:
                return Preloaded(arguments, self.env, self.directory, log)
            return subprocess.Popen(
                [*self.prefix, *self.command, *arguments],
                env=self.env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def log(self):
        return (self.directory / "serve.log").read_text()

    def shepherd(self, name="shepherd"):
        """The pid of whichever holds that lock in this state directory, or None."""
        flock = struct.Struct("hhqqi4x")
        try:
            with (self.state / name / "lock").open("rb") as lock:
                answer = fcntl.fcntl(lock, fcntl.F_GETLK, flock.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        except FileNotFoundError:
            return None
        return flock.unpack(answer)[-1] or None

    def stop(self, kill=False):
        if self.http:
            self.http.close()
        self.process.kill() if kill else self.process.terminate()
        return self.process.wait(30)

    def restart(self, *options, kill=False):
        self.stop(kill)
        self.options = [str(option) for option in options] or self.options
        return self.start()

    def close(self):
        """Ends every job, so that the shepherd leaves too."""
        try:
            if self.http and self.process.poll() is not None:
                self.restart()
            if self.http and "none" not in self.options:
                self.cancel_all()
        finally:
            self.stop()
            shutil.rmtree(self.runtime, ignore_errors=True)
            free_reserves(self.state)
        assert "Traceback" not in self.log and "internal error" not in self.log, self.log

    def cli(self, *args, **options):
        options = {"capture_output": True, "text": True, "cwd": self.directory, **options}
        options.setdefault("env", self.env)
        return subprocess.run([*self.command, *map(str, args)], check=False, **options)

    def get(self, path, **params):
        return _succeeded(self.http.get(path, params=params))

    def submit(self, jobspec, **params):
        return _succeeded(self.http.post("/v1/jobs", json=jobspec, params=params)).json()

    def job(self, job):
        return self.get(f"/v1/jobs/{_id(job)}").json()

    def jobs(self, **filters):
        return self.get("/v1/jobs", **filters).json()["jobs"]

    def wait(self, job):
        ended = self.get(f"/v1/jobs/{_id(job)}", wait=50).json()
        assert ended["state"] == "INACTIVE", ended
        return ended

    def cancel(self, job):
        return _succeeded(self.http.post(f"/v1/jobs/{_id(job)}/cancel")).json()

    def cancel_all(self):
        """Returns once no job is active."""
        eventually(lambda: not [self.cancel(job) for job in self.jobs(state="active")])

    def stdout(self, job):
        return self.get(f"/v1/jobs/{_id(job)}/stdout").text

    def run(self, jobspec):
        """The output of a job that must complete."""
        job = self.wait(self.submit(jobspec))
        assert job["result"] == "COMPLETED", (job, self.get(f"/v1/jobs/{job['id']}/stderr").text)
        return self.stdout(job)

    def resources(self):
        return self.get("/v1/resources").json()


def _id(job):
    return job if isinstance(job, str) else job["id"]


def _succeeded(response):
    assert response.is_success, f"{response.status_code}: {response.text}"
    return response
