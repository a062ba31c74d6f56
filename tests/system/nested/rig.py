"""Instances to put jobs into, and scripts to run in them."""

from skerry.jobspec import build
from tests.daemon import eventually
from tests.shapes import SLEEP

BARE_PATH = "/usr/bin:/bin"  # has neither `skerry` nor `flux`


def nested(command=SLEEP, **amounts):
    jobspec = build(command, **amounts)
    jobspec["attributes"]["system"]["nested"] = True
    return jobspec


def inside(owner):
    """The query that names a job's instance, or the top one."""
    return {"instance": owner["id"]} if owner else {}


def running(daemon, jobspec, within=None):
    job = daemon.submit(jobspec, **inside(within))
    eventually(lambda: daemon.job(job)["t_run"])
    return daemon.job(job)


def open_instance(daemon, within=None, **amounts):
    """A job that keeps its instance open until it is canceled."""
    return running(daemon, nested(**amounts), within)


def output(daemon, jobspec, within=None):
    return output_of(daemon, daemon.submit(jobspec, **inside(within)))


def output_of(daemon, job):
    ended = daemon.wait(job)
    assert ended["result"] == "COMPLETED", (
        ended,
        daemon.get(f"/v1/jobs/{ended['id']}/stderr").text,
    )
    return daemon.stdout(ended)


def batch(daemon, script, *options):
    """The id that `skerry batch` prints for a script on its stdin."""
    done = daemon.cli("batch", f"--env=PATH={BARE_PATH}", *options, input=script)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def gpus_of(job):
    return [gpu["id"] for part in job["placement"] for gpu in part["gpus"]]
