"""Run by `flux python` in the instance: answers each line of JSON with another."""

import json
import sys

import flux
import flux.job

handle = flux.Flux()


def submit(jobspecs):
    futures = [flux.job.submit_async(handle, json.dumps(jobspec)) for jobspec in jobspecs]
    return [future.get_id() for future in futures]


ACTIONS = {
    "submit": submit,
    "cancel": lambda job: flux.job.cancel(handle, job),
    "wait": lambda job: flux.job.event_wait(handle, job, "clean").name,
    "has_run": lambda job: bool(flux.job.get_job(handle, job).get("t_run")),
    "drain": lambda _: handle.rpc("job-manager.drain").get(),
}

print(handle.attr_get("broker.pid"), flush=True)
for line in sys.stdin:
    action, argument = json.loads(line)
    print(json.dumps(ACTIONS[action](argument)), flush=True)
