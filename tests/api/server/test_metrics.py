import asyncio
import random
from collections import Counter

import pytest

from skerry.jobspec import load
from skerry.scheduler.daemon import metrics
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.match.resources import Resources, name_of
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, JobState, plain_job
from skerry.scheduler.service import listing
from tests.api.rig import MIG_CLUSTER, hold, scrape, token
from tests.daemon import EXAMPLES

SERVE_OPTIONS = [MIG_CLUSTER]


def test_it_needs_a_token_and_a_read_only_one_will_do(daemon):
    assert daemon.http.get("/metrics", headers={"Authorization": ""}).status_code == 401
    reply = daemon.http.get("/metrics", headers=token(daemon, "read-only"))

    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert {line.split("_")[0] for line in reply.text.splitlines() if line[0] != "#"} == {"skerry"}


def test_jobs_are_counted_by_state_and_queue_and_add_no_series(daemon):
    before = scrape(daemon)
    first = hold(daemon, "first", queue="debug")
    hold(daemon, "capped", queue="debug")
    hold(daemon, "held", urgency=0)
    hold(daemon, "later", dependencies=[f"afterany:{first}"])
    now = scrape(daemon)

    assert {key[1:]: n for key, n in now.items() if key[0] == "jobs" and n} == {
        ("debug", "run"): 1,
        ("debug", "sched"): 1,
        ("batch", "held"): 1,
        ("batch", "depend"): 1,
    }
    assert before["longest_wait_seconds",] == 0 < now["longest_wait_seconds",]
    assert now.keys() == before.keys()


def test_each_job_is_counted_once_at_each_step(daemon):
    before = scrape(daemon)
    body = {"jobspec": {"command": ["true"]}, "copies": 50}
    ids = daemon.http.post("/v1/jobs/bulk", json=body).json()["ids"]
    daemon.http.post("/v1/jobs/wait", json={"ids": ids})
    daemon.wait(daemon.cancel(hold(daemon, "held", urgency=0)))
    more = {key: value - before[key] for key, value in scrape(daemon).items()}

    assert more["jobs_submitted_total",] == 51
    assert more["jobs_started_total",] == more["job_wait_seconds_count",] == 50
    assert more["job_wait_seconds_bucket", "3600.0"] == 50
    assert (more["jobs_ended_total", "completed"], more["jobs_ended_total", "canceled"]) == (50, 1)
    assert 1 <= more["match_seconds_count",] < 50  # A pass starts many.
    assert more["match_seconds_sum",] > 0 < more["commit_seconds_sum",]


def test_hardware_is_counted_by_state(daemon):
    daemon.http.post("/v1/nodes/node1/drain")
    hold(daemon, "share", cores=3, gpu_memory="10GB")
    hold(daemon, "slice", mig="any")
    now = scrape(daemon)

    def states(name):
        return [now[name, state] for state in ("free", "allocated", "unavailable", "excluded")]

    assert states("cores") == [12, 4, 16, 0]
    assert states("gpus") == [0, 1, 1, 0]
    assert states("mig_slices") == [3, 1, 4, 0]
    assert [now["nodes", state] for state in ("up", "drained", "down")] == [1, 1, 0]


def test_a_queue_that_the_config_lacks_gets_no_label():
    request = load(b'{"command": ["true"]}').request
    jobs = [
        plain_job(n, request, 0, t_submit=n, attributes=PLAIN_ATTRIBUTES._replace(queue=f"q{n}"))
        for n in range(25_000)
    ]
    for job in jobs[:12_000]:
        job.state = JobState.DEPEND

    counts, first = asyncio.run(metrics.count_jobs(dict(enumerate(jobs)), ["q24000"]))

    assert counts == {("depend", ""): 12_000, ("sched", ""): 12_999, ("sched", "q24000"): 1}
    assert first == 12_000


@pytest.mark.parametrize("seed", range(10))
def test_the_census_agrees_with_the_listing_whatever_is_broken(seed):
    chance = random.Random(seed)
    resources = Resources(load_cluster(EXAMPLES / "topologies" / "mig-node.json", nodes=6))
    shapes = ('"cores": 5', '"gpus": 1', '"mig": "any"', '"gpu_memory": "30GB"')
    for job in range(12):
        request = load(f'{{"command": ["true"], {chance.choice(shapes)}}}'.encode()).request
        if allocation := resources.matcher.match(request, resources.state):
            resources.take(job, allocation)
    for _ in range(2):
        resources.drain(chance.randrange(6), "why")
        resources.set_down(chance.randrange(6), "why")
        resources.withdraw_cpus(chance.randrange(6), [chance.randrange(16)])
        gpu = name_of(chance.choice(resources.cluster.nodes[0].inventory.gpus))
        resources.set_gpu_outage(
            chance.randrange(6), gpu, chance.choice(("drained", "busy")), "why"
        )

    parts, listed = (
        metrics.count_hardware(resources),
        listing.of_nodes(list(listing.node_views(resources)), resources, rehearsal=True),
    )

    grants = [grant for allocation in resources.held.values() for grant in allocation.grants]
    shared = {(grant.rank, gpu) for grant in grants for gpu, _ in grant.gpu_shares}
    assert parts["allocated"] == (
        sum(grant.cores.bit_count() for grant in grants),
        sum(grant.gpus.bit_count() for grant in grants) + len(shared),
        sum(grant.slices.bit_count() for grant in grants),
    )
    assert parts["free"] == tuple(listed["totals"][k]["free"] for k in ("cores", "gpus", "mig"))
    assert +Counter(metrics.count_nodes(resources)) == Counter(n["state"] for n in listed["nodes"])
