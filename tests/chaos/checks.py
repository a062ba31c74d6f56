"""Each check yields a sentence for every broken promise that the evidence shows."""

import re
from collections import Counter, defaultdict
from math import inf

from skerry.jobspec import idset
from tests.chaos.blows import KINDS, NODE_GRACE, NODE_TIMEOUT
from tests.chaos.run import HEAD
from tests.chaos.workload import FOR_EVER, SWEEP_WIDTH

_CLOCK_SLACK = 0.01
_LEAST_SILENCE = NODE_GRACE + NODE_TIMEOUT / 2  # It counts from the last ping.
_LOSSES = "lost", "node_lost"
_RAN_OUT = None, "exit", "signal", "output_lost"


class Attempt:
    """What the API says of one, beside what its tasks wrote and what befell their machines."""

    def __init__(self, evidence, job, told, lines):
        self.job, self.told, self.lines = job, told, lines
        self.plan = evidence.acknowledged[job["id"]]
        self.code = (told["reason"] or {}).get("code")
        self.places = {place["node"]: place for place in told["placement"]}
        self.machines = {evidence.machines[node] for node in self.places}
        self.begun = [line for line in lines if line.kind == "begin"]
        self.exits = sorted(int(line.details[0]) for line in lines if line.kind == "exit")
        # Clocks step, so its times are those of the client's looks just before and after it.
        steps, own = evidence.steps[job["id"]], 2 * told["attempt"] - 1
        self.since, _ = evidence.looks[max(look for step, look in steps.items() if step < own)]
        after = max(look for step, look in steps.items() if step <= own) + 1
        _, self.until = evidence.looks[after] if after < len(evidence.looks) else (inf, inf)

    def __str__(self):
        when = f"within {self.since:.2f} to {self.until:.2f}"
        return f"attempt {self.told['attempt']} of {self.job['id']} on {list(self.places)}, {when},"


class Case:
    def __init__(self, evidence):
        self.evidence = evidence
        self.lines = defaultdict(list)
        for line in evidence.trace:
            self.lines[line.job, line.attempt].append(line)
        self.attempts = {
            key: Attempt(evidence, job, told, self.lines[key])
            for job in evidence.jobs
            if job["id"] in evidence.acknowledged
            for told in job["attempts"]
            for key in [(job["id"], told["attempt"])]
        }
        starts = defaultdict(list)
        for attempt in self.attempts.values():
            for line in attempt.begun:
                starts[evidence.machines[line.node]].append((attempt.since, line.at))
        # A blow is felt until its machine has begun a job that was granted after it.
        self._felt = [
            (blow, min((at for t, at in starts[blow.machine] if t > blow.ended), default=inf))
            for blow in evidence.blows
        ]

    def blows(self, cost, machines, since, until):
        """Those that may have had this cost there and then, each with when it was last felt."""
        return [
            (blow, felt)
            for blow, felt in self._felt
            if blow.began <= until and since <= felt and blow.machine in machines
            if cost in KINDS[blow.kind].costs
        ]

    def excuses(self, cost, attempt, *others):
        return self.blows(cost, attempt.machines.union(others), attempt.since, attempt.until)

    def is_stepped(self, attempt):
        """A job's times never go back, so a step at any time since its submission spoils them."""
        submitted, _ = self.evidence.looks[min(self.evidence.steps[attempt.job["id"]].values())]
        return self.blows("times", {HEAD}, submitted, attempt.until)


def faults(evidence):
    case = Case(evidence)
    checks = none_lost, in_order, none_run_twice, true_attempts, true_results, true_placements
    checks += successors_in_order, few_in_doubt, true_limits
    checks += none_held_twice, whole_output, nodes_return, nothing_crashes, nothing_left
    return [fault for check in checks for fault in dict.fromkeys(check(case, evidence))]


def none_lost(_, evidence):
    listed = {job["id"] for job in evidence.jobs}
    for id in evidence.acknowledged.keys() - listed:
        yield f"{id} was acknowledged, and is gone"
    for id in (listed | {line.job for line in evidence.trace}) - evidence.acknowledged.keys():
        yield f"{id} exists, but was never acknowledged"
    for first, again in evidence.replays:
        if first != again:
            yield f"one Idempotency-Key gave {first}, and then {again}"


def in_order(_, evidence):
    """Backfill lets a job overtake only those that ask for something else."""
    listed = [job["id"] for job in evidence.jobs]
    if set(listed) == evidence.acknowledged.keys() and listed != list(evidence.acknowledged):
        yield "jobs are not listed in the order of their submission"
    firsts, latest, sent_ahead = {}, {}, evidence.moved("sent")
    for place, (id, at) in enumerate(evidence.grants):
        firsts.setdefault(id, (place, at))
    for id, plan in evidence.acknowledged.items():
        if id in firsts:
            # Times may step, and the grants of one commit are stored in any order.
            earlier = latest.get(plan.request, id)
            if all(ours < theirs for ours, theirs in zip(firsts[id], firsts[earlier], strict=True)):
                yield f"{id} overtook {earlier}, which asked for the same"
            if id not in sent_ahead:  # The next check is for those.
                latest[plan.request] = id


def successors_in_order(_, evidence):
    """Jobs leave the queue in turn, for a grant or for a node. One that comes back has its turn."""
    places = {id: place for place, id in enumerate(evidence.acknowledged)}
    granted = places.keys() & {id for id, _ in evidence.grants}  # The others have been canceled.
    requests = {id: evidence.acknowledged[id].request for id in granted}
    unsent, back = granted & evidence.moved("sent"), set()
    for word, id in evidence.moves:
        if word == "restarted":  # The last daemon may not have stored that they are back.
            back.clear()
        elif word == "back" and id in granted:
            back.add(id)
        elif word in ("granted", "sent") and id in granted:
            unsent.discard(id)
            back.discard(id)
            for other in unsent | back:
                if places[other] < places[id] and requests[other] == requests[id]:
                    yield f"{id} was {word} while {other} waited in the queue for the same"


def none_run_twice(case, evidence):
    """An attempt that was frozen may stay in memory, as long as it never runs again."""
    begun, latest = Counter(), defaultdict(int)
    for line in evidence.trace:
        begun[line.job, line.attempt, line.task] += line.kind == "begin"
        if line.attempt < latest[line.job]:
            yield f"attempt {line.attempt} of {line.job} ran on {line.node} beside a later one"
        latest[line.job] = max(latest[line.job], line.attempt)
    for (id, attempt, task), times in begun.items():
        if times > 1:
            yield f"task {task} of attempt {attempt} of {id} began {times} times"
    for id, times in Counter(id for id, _ in evidence.grants).items():
        if id in evidence.acknowledged and (id, times) not in case.attempts:
            yield f"{id} was granted resources {times} times, for fewer attempts"


def true_attempts(case, evidence):
    for attempt in case.attempts.values():
        if attempt.told["result"] and not _is_explained(attempt, case, evidence):
            ending = "{result} with code {exit_code} ({reason})".format(**attempt.told)
            truth = f"{len(attempt.begun)} tasks began, and exited with {attempt.exits}"
            yield f"{attempt} is {ending}, but {truth}: {attempt.plan}"


def _is_explained(attempt, case, evidence):
    plan, told = attempt.plan, attempt.told
    is_begun = len(attempt.begun) == plan.tasks
    if attempt.code == "cancel":
        return attempt.job["id"] in evidence.cancels
    if attempt.code == "timeout":
        ran = attempt.until - attempt.since
        # An agent's times are those at which its news arrived.
        if attempt.machines == {HEAD} and not case.is_stepped(attempt):
            ran = told["t_end"] - told["t_run"]
        return plan.beats == FOR_EVER and ran >= plan.limit - _CLOCK_SLACK
    if attempt.code == "node_unfit":
        return not is_begun and case.excuses("start", attempt)
    if attempt.code in _LOSSES:
        return (
            case.excuses("tasks", attempt)
            or (case.excuses("record", attempt) and (not is_begun or _ended_alone(attempt, case)))
            or (attempt.code == "node_lost" and _was_silent(attempt, case, evidence))
        )
    has_lost_output = attempt.code == "output_lost" and case.excuses("output", attempt, HEAD)
    return (
        attempt.exits == [0] * (plan.tasks - 1) + [plan.exit_code]
        and told["exit_code"] == plan.exit_code
        and told["result"] == ("FAILED" if plan.exit_code or has_lost_output else "COMPLETED")
    )


def _ended_alone(attempt, case):
    """With its daemon or agent dead. Its shepherd then leaves, and only files know the end."""
    machines = case.evidence.machines
    return any(
        all(line.at < felt for line in attempt.lines if machines[line.node] == blow.machine)
        for blow, felt in case.excuses("silence", attempt)
        if blow.kind == "kill"
    )


def _was_silent(attempt, case, evidence):
    """A daemon that is away or stalled must blame nobody, but it cannot tell that it is cut off."""
    machine = evidence.machines.get(attempt.told["reason"].get("node"))
    return machine in attempt.machines - {HEAD} and any(
        attempt.until - blow.began > _LEAST_SILENCE
        and (blow.machine == machine or blow.kind.endswith("packets"))
        and (blow.machine == HEAD or felt - blow.began > _LEAST_SILENCE)
        for blow, felt in case.blows(
            "silence", {machine, HEAD}, attempt.since - NODE_GRACE, attempt.until
        )
    )


def few_in_doubt(case, evidence):
    """Of the jobs that were sent ahead and never began, a blow costs no more than one a grant."""
    lost, sent_ahead = Counter(), evidence.moved("sent")
    for (id, number), attempt in case.attempts.items():
        if id in sent_ahead and number == 1 and attempt.code in _LOSSES and not attempt.begun:
            lost[*attempt.places, attempt.until] += 1
    for (node, until), count in lost.items():
        if count > SWEEP_WIDTH:
            yield f"{count} jobs that never began on {node} were lost at once, by {until:.2f}"


def true_results(_, evidence):
    """A job comes back exactly while it may, and ends as its last attempt did."""
    for job in (job for job in evidence.jobs if job["id"] in evidence.acknowledged):
        id, plan = job["id"], evidence.acknowledged[job["id"]]
        codes = [(told["reason"] or {}).get("code") for told in job["attempts"]]
        *earlier, last = [code for code in codes if code != "node_unfit"] or ["node_unfit"]
        code, cancel = (job["reason"] or {}).get("code"), evidence.cancels.get(id)
        if job["state"] != "INACTIVE":
            yield f"{id} never ended: it is in {job['state']} ({job['reason']}, {job['warnings']})"
        elif len(earlier) > plan.retries or not set(earlier) <= set(_LOSSES):
            yield f"{id} was run again without cause, after {earlier}: {plan}"
        elif code == "cancel":
            yield from [f"{id} was canceled by nobody"] * (cancel is None)
        elif cancel not in (None, "INACTIVE") and code not in ("timeout", *_LOSSES):
            yield f"{id} was canceled in {cancel}, but is {job['result']}"
        elif (
            code != last
            or code == "node_unfit"
            or (code in _LOSSES and len(earlier) < plan.retries)
        ):
            yield f"{id} ended as {code} after the attempts {codes}: {plan}"
        elif any(job[field] != job["attempts"][-1][field] for field in ("result", "exit_code")):
            yield f"{id} did not end as its last attempt did"


def true_limits(_, evidence):
    for job in (job for job in evidence.jobs if job["id"] in evidence.acknowledged):
        least = evidence.acknowledged[id := job["id"]].limit + evidence.added[id]
        if not -_CLOCK_SLACK < job["duration"] - least < evidence.in_doubt[id] + _CLOCK_SLACK:
            yield f"{id} has a time limit of {job['duration']} s, and was given {least} s"


def true_placements(case, evidence):
    """Tasks had the CPUs and GPUs that the API names, so the next check may go by the API."""
    is_rehearsed = {node["name"]: node["rehearsal"] for node in evidence.resources["nodes"]}
    for line in (line for line in evidence.trace if line.kind == "begin"):
        task, (cpus, gpus) = f"task {line.task} of {line.job}", line.details
        if not (place := _place(case, line)):
            yield f"{task} ran on {line.node}, where it was granted nothing"
            continue
        if not is_rehearsed[line.node] and _ids(cpus) != _ids(place["cpus"]):
            yield f"{task} ran on CPUs {cpus}, not {place['cpus']}"
        granted = [str(gpu["id"]) for gpu in place["gpus"]]
        seen = [] if gpus == "-1" else gpus.split(",")
        if len(seen) != len(granted) or (is_rehearsed[line.node] and seen != granted):
            yield f"{task} saw GPUs {gpus}, not {granted}"


def none_held_twice(case, evidence):
    """Once an attempt has written a line, no earlier holder of its resources writes another."""
    held, holders = {}, {}
    for line in evidence.trace:
        part = line.job, line.attempt, line.node
        if part not in held:
            place = _place(case, line) or {"cores": "", "gpus": []}
            held[part] = [f"core {core} of {line.node}" for core in _ids(place["cores"])]
            held[part] += [f"GPU {gpu['id']} of {line.node}" for gpu in place["gpus"]]
            holders |= dict.fromkeys(held[part], part)
        if taken := next((each for each in held[part] if holders[each] != part), None):
            yield f"{line.job} was still running when {holders[taken][0]} began on {taken}"
            held[part] = []


def whole_output(case, _):
    """No line is ever repeated. Where a disk was full, a job that has lost some must fail."""
    for attempt in case.attempts.values():
        lines = re.findall(rf"<{attempt.told['attempt']} (\d+) (\d+)>", attempt.job["stdout"])
        for task in range(attempt.plan.tasks):
            counts = [int(count) for writer, count in lines if int(writer) == task]
            ran_out = attempt.code in _RAN_OUT and attempt.told["result"]
            if counts == list(range(attempt.plan.beats if ran_out else len(counts))):
                continue
            is_told = attempt.job["warnings"] or not ran_out
            if counts != sorted(set(counts)) or not case.excuses("output", attempt, HEAD):
                yield f"{attempt} has the lines {counts} of task {task}: {attempt.plan}"
            elif not is_told:
                yield f"{attempt} has lost output without a warning"
            elif attempt.told["result"] == "COMPLETED":
                yield f"{attempt} has lost output, and completed"


def nodes_return(_, evidence):
    for node, reason in evidence.outages:
        if not reason:
            yield f"{node} was out of service, and did not say why"
    for node in evidence.resources["nodes"]:
        if node["state"] != "up":
            yield f"{node['name']} is still {node['state']}: {node['reason']}"


def nothing_crashes(case, evidence):
    """A daemon or an agent may refuse to start on a machine that is unfit, but not give up."""
    for machine, exits in evidence.exits.items():
        for at, had_started, words in exits:
            if had_started or not case.blows("start", {machine}, at, at):
                yield f"{machine} exited by itself at {at:.2f}: {words!r}"
    for machine, log in evidence.logs.items():
        for traceback in log.split("Traceback")[1:]:
            end = re.match(r".*(\n .*)*(\n[A-Za-z].*)?", traceback)[0].splitlines()[-4:]
            yield f"a log of {machine} has a traceback: {' '.join(' '.join(end).split())}"
        yield from (f"a log of {machine} has an {e}" for e in re.findall("internal error.*", log))


def nothing_left(_, evidence):
    yield from (f"{thing} is left" for thing in evidence.left)
    for kind in "cores", "gpus":
        count = evidence.resources["totals"][kind]
        if count["free"] != count["total"]:
            yield f"only {count['free']} of {count['total']} {kind} are free"


def _place(case, line):
    attempt = case.attempts.get((line.job, line.attempt))
    return attempt and attempt.places.get(line.node)


def _ids(text):
    return set(idset.decode(text))
