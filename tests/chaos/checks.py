"""Each check yields a sentence for every broken promise that the evidence shows."""

from collections import Counter, defaultdict

from skerry.jobspec import idset
from tests.chaos.workload import FOR_EVER

_CLOCK_SLACK = 0.01


def faults(evidence):
    checks = (
        none_lost,
        in_order,
        none_run_twice,
        true_endings,
        true_placements,
        none_held_twice,
        nothing_left,
    )
    return [fault for check in checks for fault in check(evidence)]


def none_lost(evidence):
    listed = {job["id"] for job in evidence.jobs}
    for id in evidence.acknowledged.keys() - listed:
        yield f"{id} was acknowledged, and is gone"
    for id in (listed | {id for _, id, *_ in evidence.trace}) - evidence.acknowledged.keys():
        yield f"{id} exists, but was never acknowledged"
    for first, again in evidence.replays:
        if first != again:
            yield f"one Idempotency-Key gave {first}, and then {again}"


def in_order(evidence):
    """Backfill lets a job overtake only those that ask for something else."""
    listed = [job["id"] for job in evidence.jobs]
    if set(listed) == evidence.acknowledged.keys() and listed != list(evidence.acknowledged):
        yield "jobs are not listed in the order of their submission"
    latest = {}
    for id, plan in evidence.acknowledged.items():
        for granted in evidence.grants.get(id, ()):
            earlier, then = latest.get(plan.request, (None, 0))
            if granted < then:
                yield f"{id} overtook {earlier}, which asked for the same"
            latest[plan.request] = id, granted


def none_run_twice(evidence):
    begun = Counter((id, rank) for id, rank, *_ in _lines(evidence, "begin"))
    for (id, rank), times in begun.items():
        if times > 1:
            yield f"task {rank} of {id} began {times} times"
    for id, times in evidence.grants.items():
        if len(times) > 1:
            yield f"{id} was granted resources {len(times)} times"


def true_endings(evidence):
    exits = defaultdict(list)
    for id, _, code in _lines(evidence, "exit"):
        exits[id].append(int(code))
    for job in evidence.jobs:
        id = job["id"]
        if id in evidence.acknowledged and not _is_true(job, sorted(exits[id]), evidence):
            yield (
                f"{id} is {job['result'] or job['state']} with code {job['exit_code']} "
                f"({job['reason']}), but its tasks exited with {exits[id]}: "
                f"{evidence.acknowledged[id]}"
            )


def _is_true(job, exits, evidence):
    plan, cancel = evidence.acknowledged[job["id"]], evidence.cancels.get(job["id"])
    if job["state"] != "INACTIVE":
        return False
    if job["result"] == "CANCELED":
        return cancel is not None
    if job["result"] == "TIMEOUT":
        ran = job["t_inactive"] - job["t_run"]
        return plan.beats == FOR_EVER and ran >= plan.limit - _CLOCK_SLACK
    if (job["reason"] or {}).get("code") == "lost":
        # A shepherd that died before it could say that it had started takes the job with it too.
        # The job's other nodes may then start later still, so `t_run` is no bound.
        since = evidence.grants[job["id"]][0] if exits else job["t_submit"]
        kills = evidence.shepherd_kills
        return any(since <= after and before <= job["t_inactive"] for before, after in kills)
    return (
        cancel in (None, "INACTIVE")
        and exits == [0] * (plan.tasks - 1) + [plan.exit_code]
        and job["exit_code"] == plan.exit_code
        and job["result"] == ("FAILED" if plan.exit_code else "COMPLETED")
    )


def true_placements(evidence):
    """Tasks had the CPUs and GPUs that the API names, so the next check may go by the API."""
    places = {(job["id"], one["node"]): one for job in evidence.jobs for one in job["placement"]}
    for id, rank, node, cpus, gpus in _lines(evidence, "begin"):
        if not (place := places.get((id, node))):
            yield f"task {rank} of {id} ran on {node}, where it was granted nothing"
            continue
        if not evidence.resources["rehearsal"] and _ids(cpus) != _ids(place["cpus"]):
            yield f"task {rank} of {id} ran on CPUs {cpus}, not {place['cpus']}"
        if (0 if gpus == "-1" else gpus.count(",") + 1) != len(place["gpus"]) or (
            evidence.resources["rehearsal"]
            and gpus != (",".join(str(gpu["id"]) for gpu in place["gpus"]) or "-1")
        ):
            yield f"task {rank} of {id} saw GPUs {gpus}, not {place['gpus']}"


def none_held_twice(evidence):
    """Once a job has written a line, no earlier holder of its cores or GPUs writes another."""
    held = {job["id"]: list(_resources(job)) for job in evidence.jobs}
    holders, seen, clashes = {}, set(), {}
    for _, id, *_ in evidence.trace:
        for resource in held.get(id, ()):
            if id not in seen:
                holders[resource] = id
            elif holders[resource] != id:
                clashes.setdefault((id, holders[resource]), resource)
        seen.add(id)
    for (first, second), resource in clashes.items():
        yield f"{first} was still running when {second} began on {resource}"


def nothing_left(evidence):
    if evidence.processes_left:
        yield f"processes are left: {evidence.processes_left}"
    if evidence.directories_left:
        yield f"directories are left: {evidence.directories_left}"
    for kind in "cores", "gpus":
        count = evidence.resources["totals"][kind]
        if count["free"] != count["total"]:
            yield f"only {count['free']} of {count['total']} {kind} are free"
    if "Traceback" in evidence.logs:
        yield f"a log has {evidence.logs[evidence.logs.index('Traceback') :][:3000]}"


def _lines(evidence, kind):
    return [rest for first, *rest in evidence.trace if first == kind]


def _ids(text):
    return set(idset.decode(text))


def _resources(job):
    for place in job["placement"]:
        yield from (f"core {core} of {place['node']}" for core in _ids(place["cores"]))
        yield from (f"GPU {gpu['id']} of {place['node']}" for gpu in place["gpus"])
