"""Somebody with the tools and Skerry's wheel in one environment, and a daemon running."""

import json
import subprocess
import textwrap
import time

import yaml

from tests.daemon import eventually

# Text that a shell, Python's repr or Skerry's {{tags}} would each change.
AWKWARD = "it's $HOME `id` {{id}}"


class User:
    def __init__(self, home, daemon, directory):
        self.home = home
        self.daemon = daemon
        self.directory = directory
        self.env = daemon.env | {"PATH": f"{home}/bin:/usr/bin:/bin", "HOME": str(directory)}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # the tools take seconds to compile
        self._earlier = {job["id"] for job in daemon.jobs(limit=1000, tree=True)}
        self._started = []

    def write(self, name, text):
        (self.directory / name).write_text(textwrap.dedent(text))
        return name

    def read(self, pattern):
        [path] = self.directory.glob(pattern)
        return path.read_text()

    def start(self, *command):
        """Its stdout and stderr are one pipe."""
        process = subprocess.Popen(
            list(map(str, command)),
            env=self.env,
            cwd=self.directory,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._started.append(process)
        return process

    def finish(self, process, code=0):
        said, _ = process.communicate(timeout=100)
        assert process.returncode == code, said
        return said

    def run(self, *command, code=0):
        return self.finish(self.start(*command), code)

    def jobs(self, name=None):
        """Those of this test, in every instance, oldest first."""
        jobs = self.daemon.jobs(limit=1000, tree=True, **({"name": name} if name else {}))
        return [job for job in reversed(jobs) if job["id"] not in self._earlier]

    def running(self, name):
        self.sees(name, "state", ["RUN"])

    def sees(self, name, field, values):
        """Waits until the jobs of that name have these values. The tools take seconds."""
        deadline = time.monotonic() + 90
        while (found := [job[field] for job in self.jobs(name)]) != values:
            assert time.monotonic() < deadline, found
            time.sleep(0.1)

    def jobspec(self, job):
        return json.loads(self.daemon.get(f"/v1/jobs/{job['id']}/jobspec").text)

    def amounts(self, job):
        """The jobspec's resources, as a count for each type."""
        found, vertices = {}, self.jobspec(job)["resources"]
        for vertex in vertices:
            count = vertex["count"]
            found[vertex["type"]] = f"{count}{vertex['unit']}" if "unit" in vertex else count
            vertices += vertex.get("with", [])
        return found

    def system(self, job):
        return self.jobspec(job)["attributes"]["system"]

    def leave(self):
        for process in self._started:
            if process.returncode is None:
                process.kill()
                process.communicate()
        if self.daemon.process.poll() is not None:
            self.daemon.start()
        eventually(lambda: not [self.daemon.cancel(j) for j in self.daemon.jobs(state="active")])


def study(user, steps, parameters=None, **batch):
    """Writes a study for Maestro, and returns the file's name."""
    document = {
        "description": {"name": "test", "description": "A test."},
        "batch": {"type": "skerry", **batch},
        "study": [{"name": k, "description": "A step.", "run": run} for k, run in steps.items()],
    }
    if parameters:
        labelled = {k: {"values": [v], "label": f"{k}.%%"} for k, v in parameters.items()}
        document["global.parameters"] = labelled
    return user.write("study.yaml", yaml.safe_dump(document, sort_keys=False))
