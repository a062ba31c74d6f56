"""Saying why jobs wait, on Alibaba's cluster when it is nearly full."""

from collections import Counter
from collections.abc import Iterator

from benchmarks import alibaba
from benchmarks.meter import metered, settle

_SAMPLE = 300


def reasons(python: str) -> Iterator[str]:
    """Single submissions that start and that wait; then 1,000 waiting jobs listed, and fitted."""
    jobs = [task.job() for task in alibaba.arrivals(alibaba.tasks(), seed=42, load=1.4)]
    with alibaba.cluster(python) as daemon:
        done = 0
        for first in 4000, len(jobs) - _SAMPLE:
            daemon.submit_all(jobs[done:first])
            settle(daemon)
            done = first + _SAMPLE
            with metered(daemon) as cost:
                replies = [daemon.call("POST", "/v1/jobs", job) for job in jobs[first:done]]
            waiting = sum(reply["state"] == "SCHED" for reply in replies)
            yield f"{_SAMPLE} submissions, of which {waiting} wait: {cost.each(_SAMPLE)}"
        with metered(daemon) as cost:
            listed = daemon.call("GET", "/v1/jobs?state=sched&limit=1000")["jobs"]
        yield f"a list of {dict(Counter(job['reason']['code'] for job in listed))}: {cost}"
        with metered(daemon) as cost:
            daemon.call("POST", "/v1/fit", {"jobspecs": jobs[:1000]})
        yield f"a fit of 1,000: {cost}"


WORK = (reasons,)
