"""A real daemon on this machine's cores, and on the GPUs of a stand-in driver."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from tests.daemon import Daemon, eventually
from tests.scheduler.discovery.fake_nvml import FakeDriver
from tests.shapes import SLEEP

LOST = dict.fromkeys(("HandleByIndex", "UUID", "FieldValues"), pynvml.NVML_ERROR_GPU_IS_LOST)
ELSEWHERE = 2**22 + 7  # a pid from another namespace, since no pid here is as great


def needs_the_drivers_pids():
    if str(Path("/proc/self/ns/pid").readlink()) != "pid:[4026531836]":
        pytest.skip("needs the host's pid namespace")


class Node(Daemon):
    def __init__(self, directory, gpus, *options, env=None, start_status=0, **how):
        self.driver = FakeDriver(directory)
        self.usual = list(gpus)
        self.set(self.usual, start_status=start_status)
        # The stand-in GPUs have no device files to contain jobs to.
        options = ("--containment", "off", *options)
        super().__init__(directory, options, self.driver.environ | (env or {}), **how)
        if "CUDA_VISIBLE_DEVICES" not in (env or {}):
            self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def set(self, gpus, **how):
        self.gpus = list(gpus)
        self.driver.set(self.gpus, **how)

    def change(self, index, **changes):
        self.gpus[index] = replace(self.gpus[index], **changes)
        self.set(self.gpus)

    @property
    def entry(self):
        return self.resources()["nodes"][0]

    def states(self):
        return [gpu["state"] for gpu in self.entry["gpus"]]

    def await_states(self, *states):
        eventually(lambda: self.states() == list(states))
        return [gpu["reason"] for gpu in self.entry["gpus"]]

    def warnings(self):
        return [warning for warning in self.resources()["warnings"] if "watched" in warning]

    def order(self, verb):
        response = self.http.post(f"/v1/nodes/{self.entry['name']}/{verb}")
        assert response.is_success, response.text
        return response.json()

    def live(self, job):
        """This also takes a look at the GPUs."""
        return self.get(f"/v1/jobs/{job['id']}/processes").json()

    def hold(self, **fields):
        """A job that runs until it is canceled, with its one process's pid."""
        job = self.submit({"command": SLEEP, **fields})
        found = eventually(
            lambda: [p for p in self.live(job)["processes"] if p["command"] == "sleep"]
        )
        return job | {"pid": found[0]["pid"]}

    def end(self, job):
        self.cancel(job)
        return self.wait(job)

    def refusal(self, jobspec):
        response = self.http.post("/v1/jobs", json=jobspec)
        assert response.status_code == 422, response.text
        return response.json()["reason"]["message"]

    def reset(self):
        eventually(lambda: not [self.cancel(job) for job in self.jobs(state="active")])
        self.set(self.usual)
        self.order("undrain")


@contextmanager
def running(directory, gpus, *options, **how):
    node = Node(directory, gpus, *options, **how)
    try:
        yield node.start()
    finally:
        node.close()


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""
