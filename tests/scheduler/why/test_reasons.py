"""Every number in a reason agrees with a recount, and every hint holds when it is followed."""

from collections import Counter
from dataclasses import replace

import pytest

from skerry.jobspec.count import Count
from skerry.scheduler.match import topology
from tests.scheduler.core.untidy import MB, History
from tests.scheduler.history import for_each_seed
from tests.scheduler.why.recount import MPS_CLIENTS, SIZES, Recount

SEEDS, STEPS = 70, 30


@pytest.fixture(autouse=True)
def few_mps_clients(monkeypatch):
    monkeypatch.setattr(topology, "MPS_CLIENTS", MPS_CLIENTS)


def lowered(resources, kind, count):
    """Each way to lower one vertex of that type to the count."""
    for position, vertex in enumerate(resources):
        below = lowered(vertex.children, kind, count)
        variants = [vertex._replace(children=children) for children in below]
        if vertex.type == kind and vertex.count.min > count:
            variants.append(vertex._replace(count=Count(count, count)))
        yield from ((*resources[:position], v, *resources[position + 1 :]) for v in variants)


def follow_hint(history, job, reason):
    """As a user would: by `update`, or by submitting it anew. Returns whether it could be tried."""
    bench, (resource, count) = history.bench, reason["would_start_with"].values()
    if resource == "duration":
        planner = bench.table.scheduler_of(job)
        members = planner.view.members_with(job) if job.attributes.together else [job]
        for member in members:
            bench.change(member, duration=min(count, member.duration or count))
    else:
        count //= MB if resource in SIZES else 1
        variants = list(lowered(job.request.resources, resource, count))
        is_another_member = job.attributes.together and not is_the_member(bench, job, reason)
        # Once the line is sorted again, as any change would have it, that place is another's.
        is_overtaken = "kept its place" in reason["message"] and "users_ahead" in reason
        if len(variants) != 1 or is_another_member or is_overtaken:
            return False
        wish, less = history.wishes[job.request], job.request._replace(resources=variants[0])
        history.wishes.setdefault(less, wish._replace(is_flat=False))
        if "kept its place" in reason["message"] or job.attributes.submission_id:
            planner = bench.table.scheduler_of(job)
            planner.dequeue(job)
            job.request = less
            planner.enqueue(job)
            bench.tell()
        else:
            bench.cancel(job)
            job = bench.submit(less, job.duration, urgency=job.urgency, **job.attributes._asdict())
    assert job.allocation is not None, f"{reason['message']}: but {bench.why(job)['message']}"
    return True


def is_the_member(bench, job, reason):
    members = bench.table.scheduler_of(job).view.members_with(job)
    return f"and job {members.index(job) + 1}:" in reason["message"]


def recount(history, job, reason):
    if job.attributes.together and job.id in history.bench.core.active:
        stand_in = history.bench.table.scheduler_of(job).view.stand_in_for(job)
        job = replace(stand_in) if stand_in else job
    try:
        Recount(history, job).check(reason)
    except (AssertionError, TypeError) as error:  # The second, if a claim is not in the sentence.
        error.add_note(f"{job.request}\n{reason}")
        raise


def live(seed, seen):
    history = History(seed)
    bench, rng = history.bench, history.rng
    for _ in range(STEPS):
        history.drift()
        jobs, ties = history.jobs()
        if not (reasons := history.refusals(jobs, ties)):
            bench.submit_all(*jobs, **ties)
        waiting = rng.sample(bench.waiting, min(len(bench.waiting), 3))
        reasons += [(job, bench.why(job)) for job in waiting]
        for job, reason in reasons:
            recount(history, job, reason)
            assert reason["code"] != "starting" and "it fits, and" not in reason["message"], job
            seen.update(filter(None, map(reason.get, ("code", "cause", "resource", "per"))))
            seen["nested"] += bool(job.attributes.parent)
        hinted = [pair for pair in reasons if pair[1].get("would_start_with")]
        if hinted and rng.random() < 0.4:
            job, reason = rng.choice(hinted)
            seen[f"less {reason['would_start_with']['resource']}"] += follow_hint(
                history, job, reason
            )


def test_every_number_agrees_with_a_recount_and_every_hint_holds():
    seen = Counter()

    for_each_seed(range(SEEDS), lambda seed: live(seed, seen))

    expected = """
        resources_busy resources_unavailable reserved queued cap over_limit unsatisfiable nested
        busy exclusive drained withdrawn too_small gpu_filter constraint together cluster socket
        core gpu memory gpu-memory mps-client mig mig-1g.5gb ssd license node slot rack
    """
    hints = [f"less {each}" for each in ("core", "gpu", "memory", "slot", "node", "duration")]
    assert [each for each in expected.split() + hints if not seen[each]] == []
