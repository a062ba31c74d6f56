"""A client that submits, cancels and watches, and repeats each request until it is answered."""

import json
import socket
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.builder import build
from tests.chaos.machines import now

TASK = Path(__file__).with_name("task.sh")
FOR_EVER, LONG = -1, 100  # beats; the latter outlast a node's grace
_BACKLOG = 20  # active jobs: enough that some always wait, and few enough to drain quickly
_SWEEP, _SWEEP_PAUSE = 100, 1  # jobs, which are so short that they are sent ahead; and seconds
SWEEP_WIDTH = 2  # how many of them run at once
_ADDED = 0.25  # seconds by which a limit is extended, which add up without rounding
_FILES = {"input": {"mode": 0o100644, "encoding": "utf-8", "data": "It takes a block."}}


class Plan(NamedTuple):
    host: str | None = None
    nodes: int | None = None
    tasks: int = 1
    cores: int = 1
    gpus: int = 0
    limit: float = 0
    beats: int = 0  # of 80 ms
    exit_code: int = 0  # of its last task; above 128, that task kills itself with a signal
    stray: str = "none"
    retries: int = 0  # for a lost node. With any, it is leased.
    labelled: bool = False  # its tasks then start from a helper, and their output has a relay
    has_files: bool = False

    @property
    def request(self):
        return self[:6]

    def jobspec(self, cwd):
        jobspec = build(
            [str(word) for word in ("bash", TASK, self.beats, self.exit_code, self.stray)],
            **{name: getattr(self, name) for name in ("nodes", "tasks", "cores", "gpus")},
            duration=self.limit,
            cwd=str(cwd),
            constraint=self.host and {"hostlist": [self.host]},
            retries=self.retries,
            retry_delay=0.3 if self.retries else None,
            retry_on=["node-loss"] if self.retries else None,
            shell_options={"output": {"stdout": {"label": self.labelled}}},
        )
        jobspec["attributes"]["system"] |= {"files": _FILES} if self.has_files else {}
        return jobspec


def _sent_ahead(jobs):
    return [job["id"] for job in jobs if (job["reason"] or {}).get("code") == "sent_ahead"]


def plan_job(random, nodes):
    """For one node by name, or for any; those are so large that they compete for the rehearsed."""
    choose = random.choice
    beats = random.choices((0, 2, 6, 25, LONG, FOR_EVER), (35, 25, 20, 6, 4, 10))[0]
    if nodes and random.random() < 0.3:
        shape, beats = Plan(host=choose(nodes)), min(beats, 25)
    else:
        width, tasks = choose(((None, 1), (None, 1), (None, 2), (None, 4), (2, 2), (2, 4)))
        gpus = choose((0, 1, 2)) if tasks < 4 else 0
        shape = Plan(None, width, tasks, choose((1, 5, 9)), gpus)
    return shape._replace(
        limit=0.4 if beats == FOR_EVER else choose((0, 600)),
        beats=beats,
        exit_code=choose((0, 0, 0, 1, 7, 137)),
        stray=random.choices(("none", "background", "slow", "deaf"), (70, 10, 19, 1))[0],
        retries=choose((0, 1, 2)),
        labelled=random.random() < 0.3,
        has_files=random.random() < 0.3,
    )


def plan_sweep(random, nodes):
    """For one node, or for any. A few turn out long, and so have the others recalled."""
    host = random.choice((None, random.choice(nodes)))
    short = Plan(host, limit=3600, retries=random.choice((0, 0, 1)))
    odd = short._replace(beats=2), short._replace(exit_code=1), short._replace(stray="background")
    return random.choices((short, *odd), (94, 1, 4, 1), k=_SWEEP)


class Client:
    def __init__(self, head, cwd, random):
        self.acknowledged = {}  # plans by job id, in order
        self.cancels = {}  # by job id, the state that the reply showed
        self.added = Counter()  # by job id, the seconds that replies have said were added
        self.in_doubt = Counter()  # the same, for which a job had ended before a repeat's reply
        self.replays = []  # the ids of a submission, and those given when it was sent again
        self.looks = []  # at the active jobs: when each was asked for, and when answered
        # By job, the last look that found it at each step: 2n - 1 in attempt n, 2n after it.
        self.steps = defaultdict(dict)
        self.outages = set()  # a node that was seen out of service, and the reason given
        self.is_running_ahead = False  # at the last look
        self.submitting = threading.Event()
        self.has_enough = threading.Event()
        self.patience = 60  # seconds without an answer
        self._head, self._cwd, self._random = head, cwd, random
        self._sent = []

    def work(self, nodes):
        random, sweep, next_sweep = self._random, (), now()
        while not self.has_enough.wait(0.07):
            every = self.active()
            ahead, active = _sent_ahead(every), [job for job in every if job["id"] not in sweep]
            if len(active) < len(every):
                next_sweep = now() + _SWEEP_PAUSE
            elif now() > next_sweep:
                sweep = set(
                    self.submit(plan_sweep(random, self.nodes_up() or nodes), is_sweep=True)
                )
            # Those that wait for a node that is down must not keep work from the others.
            hosts = Counter(self.acknowledged.get(job["id"], Plan()).host for job in active)
            if hosts[None] < _BACKLOG:
                idle = [node for node in nodes if hosts[node] < 3]
                plans = [plan_job(random, idle) for _ in range(4)]
                burst = plans[0]._replace(beats=0, limit=0, stray="none")
                self.submit(random.choice((plans[:1], plans[:1] * 3, plans, plans, [burst] * 8)))
            if active and random.random() < 0.1:
                self.cancel(random.choice(active)["id"])
            if ahead and random.random() < 0.2:
                self.cancel(random.choice(ahead))
            if running := [job["id"] for job in active if job["state"] == "RUN"]:
                self._meddle(random.choice(running))
            if self._sent and random.random() < 0.05:
                key, path, body, ids = random.choice(self._sent)
                self.replays.append((ids, self._post(key, path, body)))
            if random.random() < 0.2:
                self.nodes_up()

    def submit(self, plans, *, is_sweep=False):
        jobspecs = [plan.jobspec(self._cwd) for plan in plans]
        path, body = "/v1/jobs/bulk", {"jobspecs": jobspecs}
        if is_sweep:  # Only jobs that are first in the queue are sent ahead.
            path, body = f"{path}?urgency=17", body | {"max_running": SWEEP_WIDTH}
        elif len(plans) == 1:
            path, body = "/v1/jobs", jobspecs[0]
        elif len(set(plans)) == 1:
            body = {"jobspec": jobspecs[0], "copies": len(plans)}
        key = f"submission-{len(self._sent)}"
        self.submitting.set()
        ids = self._post(key, path, body)
        self._sent.append((key, path, body, ids))
        self.acknowledged.update(zip(ids, plans, strict=True))
        for id in ids:
            self.steps[id][0] = len(self.looks) - 1
        return ids

    def cancel(self, job):
        reply = self.ask("POST", f"/v1/jobs/{job}/cancel")
        self.cancels.setdefault(job, json.loads(reply)["state"])

    def _meddle(self, job):
        """Now and then, signal the job harmlessly, or extend it with a request that comes twice."""
        draw, body = self._random.random(), {"ids": [job]}
        if draw < 0.05:
            self.ask("POST", "/v1/jobs/signal", json.dumps(body | {"signal": "CONT"}))
        elif draw < 0.15 and job in self.acknowledged and self.acknowledged[job].limit:
            body, key = json.dumps(body | {"duration": f"+{_ADDED}s"}), f"{len(self.looks)}"
            replies = [
                self.ask("POST", "/v1/jobs/update", body, {"Idempotency-Key": key})
                for _ in range(2)
            ]
            is_sure = any(json.loads(reply)["updated"] for reply in replies)
            (self.added if is_sure else self.in_doubt)[job] += _ADDED

    def active(self):
        asked, jobs = now(), self.get("/v1/jobs?state=active&limit=1000")["jobs"]
        self.is_running_ahead = bool(_sent_ahead(jobs))
        for job in jobs:
            step = 2 * job["attempt"] - (job["state"] in ("RUN", "CLEANUP"))
            step += bool(_sent_ahead([job]))  # It may have begun, unheard.
            self.steps[job["id"]][step] = len(self.looks)
        self.looks.append((asked, now()))
        return jobs

    def nodes_up(self):
        nodes = self.get("/v1/resources")["nodes"]
        self.outages |= {(node["name"], node["reason"]) for node in nodes if node["state"] != "up"}
        return [node["name"] for node in nodes if node["state"] == "up"]

    def all_jobs(self):
        """Oldest first, each with its attempts and its output."""
        page = self.get("/v1/jobs?limit=1000")
        jobs = page["jobs"]
        while page["next"]:
            page = self.get(f"/v1/jobs?limit=1000&cursor={page['next']}")
            jobs += page["jobs"]
        for job in jobs:
            job |= self.get(f"/v1/jobs/{job['id']}/attempts")
            job["stdout"] = self.ask("GET", f"/v1/jobs/{job['id']}/stdout").decode()
        return jobs[::-1]

    def grants(self):
        """Each job and its time, in the order in which they were stored."""
        lines = self.ask("GET", "/v1/events?since=start&follow=false&name=alloc").splitlines()
        events = (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))
        return [(event["job"], event["timestamp"]) for event in events]

    def get(self, path):
        return json.loads(self.ask("GET", path))

    def ask(self, method, path, body=None, headers=()):
        began = now()
        while now() - began < self.patience:
            try:
                status, reply = self._ask_once(method, path, body, dict(headers))
            except (OSError, HTTPException) as error:
                status, reply = 503, error
            if status not in (503, 507):
                assert status < 300, f"{method} {path} got {status}: {reply}"
                return reply
            time.sleep(0.05)
        raise AssertionError(f"no answer to {method} {path} in {self.patience} s")

    def _post(self, key, path, body):
        reply = json.loads(self.ask("POST", path, json.dumps(body), {"Idempotency-Key": key}))
        return reply.get("ids") or [reply["id"]]

    def _ask_once(self, method, path, body, headers):
        # Not httpx, which leaks a Unix socket each time that it cannot connect.
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(30)
            connection.sock.connect(str(self._head.runtime / "shared" / "skerry.sock"))
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read()
