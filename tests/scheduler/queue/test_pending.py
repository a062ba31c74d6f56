"""The waiting jobs as sets, against plain lists."""

import random

import pytest

from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, plain_job
from skerry.scheduler.queue import pending
from skerry.scheduler.queue.fairshare import FairShare
from skerry.scheduler.queue.segment import Query, Traits
from tests.scheduler.match.build import request

ONE = request("slot>core")


def traits_of(job):
    return Traits({"size": job.duration} if job.duration else {}, [job.id % 3])


@pytest.mark.parametrize("seed", range(20))
def test_the_queue_offers_the_first_job_that_is_not_parked(seed, monkeypatch):
    monkeypatch.setattr(pending, "_SEGMENT", 8)
    monkeypatch.setattr(pending, "_BATCH", 3)
    rng, fairshare = random.Random(seed), FairShare(100 * (seed % 2))
    queue, ids = pending.PendingQueue(fairshare), rng.sample(range(1, 10**6), 1000)
    users = [f"user{n}" for n in range(rng.choice([1, 3, 12]))]
    waiting, closed, aside = [], set(), set()
    if seed % 4 < 2:
        ids.sort(reverse=True)

    def turn_of(job):
        return -job.urgency, fairshare.usage(job.attributes.user), job.id

    for now in range(400):
        first, chance = queue.first(), rng.random()
        assert first is min(set(waiting) - closed, key=turn_of, default=None)
        assert queue.first_of_all() is min(waiting, key=turn_of, default=None)
        assert queue.copy(fairshare).first() is first
        assert len(queue) == len(set(waiting) - aside)
        if chance < 0.4 or not waiting:
            attributes = PLAIN_ATTRIBUTES._replace(user=rng.choice(users))
            size, urgency = rng.choice([0, rng.randrange(2**40)]), rng.choice([8, 16, 16])
            new = sorted(ids.pop() for _ in range(rng.choice([1] * 12 + [2, 11])))
            waiting += (plain_job(id, ONE, size, 0, urgency, attributes) for id in new)
            monkeypatch.setattr(pending, "_SPARE_SEGMENTS", 100 if closed - aside else -100)
            queue.add(*waiting[-len(new) :])
        elif chance < 0.65:
            queue.remove(waiting.pop(rng.randrange(len(waiting))))
        elif chance < 0.75:
            fairshare.tick(now)
            fairshare.change(rng.choice(users), rng.uniform(-0.5, 1), now)
        elif chance < 0.8 and first:
            queue.set_aside(first)
            closed.add(first)
            aside.add(first)
        elif chance < 0.92:
            queue.describe(traits_of, rng.choice([None, first]))
            least, most = sorted(rng.choice(waiting).duration for _ in range(2))
            query = Query({"size": least}, [mark := rng.randrange(3)], {"size": most})
            queue.park(queue.select(query, queue.opened()))
            answering = (job for job in waiting if least <= job.duration <= most)
            closed |= {job for job in answering if job.id % 3 == mark and queue.has_traits(job)}
        else:
            queue.unpark_all()
            closed, aside = set(), set()
