"""A client that submits and cancels, and repeats each request until it is answered."""

import json
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.build import build

TASK = Path(__file__).with_name("task.sh")
FOR_EVER = -1
_BACKLOG = 16  # active jobs: enough that some always wait, and few enough to drain quickly


class Plan(NamedTuple):
    tasks: int
    cores: int
    gpus: int
    limit: float
    beats: int  # of 50 ms
    exit_code: int  # of its last task; above 128, that task kills itself with a signal
    stray: str
    labelled: bool  # its tasks then start from a helper process, and their output has a relay

    @property
    def request(self):
        return self.tasks, self.cores, self.gpus, self.limit

    def jobspec(self, cwd):
        return build(
            [str(word) for word in ("sh", TASK, self.beats, self.exit_code, self.stray)],
            tasks=self.tasks,
            cores=self.cores,
            gpus=self.gpus,
            duration=self.limit,
            cwd=str(cwd),
            shell_options={"output": {"stdout": {"label": self.labelled}}},
        )


def plan_job(random, totals):
    """One of a few sizes, each large enough that jobs compete for cores and GPUs."""
    tasks = min(random.choice((1, 1, 1, 2, 4)), totals["cores"]["total"])
    cores = max(totals["cores"]["total"] // random.choice((8, 16)), 1)
    gpus = random.choice((0, 1, 2)) if totals["gpus"]["total"] >= 2 * tasks else 0
    beats = random.choices((0, 2, 6, 40, FOR_EVER), (40, 25, 20, 5, 10))[0]
    limit = 0.4 if beats == FOR_EVER else random.choice((0, 600))
    exit_code = random.choice((0, 0, 0, 1, 7, 137))
    stray = random.choices(("none", "background", "slow", "deaf"), (70, 10, 19, 1))[0]
    return Plan(tasks, cores, gpus, limit, beats, exit_code, stray, random.random() < 0.3)


class Client:
    def __init__(self, socket_path, cwd, random):
        self.acknowledged = {}  # plans by job id, in order
        self.cancels = {}  # by job id, the state that the reply showed
        self.replays = []  # the ids of a submission, and those given when it was sent again
        self.retries = 0
        self.submitting = threading.Event()
        self.has_enough = threading.Event()
        self.patience = 120  # seconds without an answer
        self._socket_path = str(socket_path)
        self._cwd = cwd
        self._random = random
        self._sent = []

    def work(self):
        totals = self.get("/v1/resources")["totals"]
        while not self.has_enough.is_set():
            active = self.active()
            if len(active) < _BACKLOG:
                self.submit([plan_job(self._random, totals) for _ in range(4)])
            if active and self._random.random() < 0.1:
                job = self._random.choice(active)["id"]
                reply = self._ask("POST", f"/v1/jobs/{job}/cancel")
                self.cancels.setdefault(job, json.loads(reply)["state"])
            if self._sent and self._random.random() < 0.05:
                key, path, body, ids = self._random.choice(self._sent)
                self.replays.append((ids, self._post(key, path, body)))
            time.sleep(0.05)

    def submit(self, plans):
        """One of the plans, copies of one, all of them, or a burst of instant jobs."""
        jobspecs = [plan.jobspec(self._cwd) for plan in plans]
        single = "/v1/jobs", jobspecs[0], plans[:1]
        copies = "/v1/jobs/bulk", {"jobspec": jobspecs[0], "copies": 3}, plans[:1] * 3
        several = "/v1/jobs/bulk", {"jobspecs": jobspecs}, plans
        instant = plans[0]._replace(beats=0, limit=0, stray="none")
        burst = (
            "/v1/jobs/bulk",
            {"jobspec": instant.jobspec(self._cwd), "copies": 12},
            [instant] * 12,
        )
        path, body, plans = self._random.choice((single, single, copies, several, burst))
        key = f"submission-{len(self._sent)}"
        self.submitting.set()
        ids = self._post(key, path, body)
        self._sent.append((key, path, body, ids))
        self.acknowledged.update(zip(ids, plans, strict=True))

    def active(self):
        return self.get("/v1/jobs?state=active")["jobs"]

    def all_jobs(self):
        """Oldest first."""
        page = self.get("/v1/jobs?limit=1000")
        jobs = page["jobs"]
        while page["next"]:
            page = self.get(f"/v1/jobs?limit=1000&cursor={page['next']}")
            jobs += page["jobs"]
        return jobs[::-1]

    def eventlog(self, job):
        return list(map(json.loads, self._ask("GET", f"/v1/jobs/{job}/eventlog").splitlines()))

    def get(self, path):
        return json.loads(self._ask("GET", path))

    def _post(self, key, path, body):
        reply = json.loads(self._ask("POST", path, json.dumps(body), {"Idempotency-Key": key}))
        return reply.get("ids") or [reply["id"]]

    def _ask(self, method, path, body=None, headers=()):
        began = time.monotonic()
        while time.monotonic() - began < self.patience:
            try:
                return self._ask_once(method, path, body, dict(headers))
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.03)
            except (ConnectionError, HTTPException):
                self.retries += body is not None
        raise TimeoutError(f"no answer to {method} {path}")

    def _ask_once(self, method, path, body, headers):
        # Not httpx, which leaks a Unix socket each time that it cannot connect.
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(60)
            connection.sock.connect(self._socket_path)
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                reply = response.read()
        assert response.status < 300, f"{method} {path}: {reply}"
        return reply
