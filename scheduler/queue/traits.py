"""What a waiting job can be found by, and the queries for jobs that ask for at least as much."""

from collections.abc import Hashable, Iterable
from math import inf
from struct import Struct

from skerry.jobspec.model import Request
from skerry.scheduler.match.footprint import ANYWHERE, Footprint, Footprints, Reading
from skerry.scheduler.model.job import Job, JobAttributes
from skerry.scheduler.queue.quotas import Quotas, Scope
from skerry.scheduler.queue.segment import Query, Traits
from skerry.scheduler.queue.size import GRAIN, ROUNDING, Sizes

PREEMPTIBLE = Query(marks=["preemptible"])
_LEAST, _MOST = ({name: (end, name) for name in ("jobs", "cores", "gpus")} for end in "<>")
_FLOAT, _INTEGER = Struct("d"), Struct("Q")
_REQUESTS_KEPT = 256  # A sweep takes turns among a few.


class Describer:
    """Describes jobs, for one cluster."""

    def __init__(self, footprints: Footprints, quotas: Quotas, sizes: Sizes) -> None:
        self._footprints, self._quotas, self._sizes = footprints, quotas, sizes
        # By the request's id, since hashing it is slow.
        self._last: dict[int, tuple[Request, JobAttributes, float, Traits]] = {}

    def of(self, job: Job) -> Traits:
        if job.setback:
            return self._new(job)
        own = job.attributes
        if last := self._last.get(id(job.request)):
            _, other, duration, traits = last
            if other is own or other == own:
                if job.duration == duration:
                    return traits
                return Traits({**traits.amounts, "span": _in_order(job.span or inf)}, traits.marks)
        if len(self._last) == _REQUESTS_KEPT:
            self._last.clear()
        self._last[id(job.request)] = job.request, own, job.duration, (traits := self._new(job))
        return traits

    def _new(self, job: Job) -> Traits:
        form, sizes, footprint = reading = self._footprints.read(job.request)
        amounts: dict[Hashable, int] = {"form": form.number, "span": _in_order(job.span or inf)}
        amounts.update(footprint.amounts.items())
        amounts.update(sizes.items())
        marks: list[Hashable] = [footprint.hosts]
        if self._quotas.covers(job):
            marks += (scope for scope, _ in self._quotas.caps_on(job))
            for names, bound in zip((_LEAST, _MOST), self._sizes.bounds(reading), strict=True):
                amounts.update(zip(names.values(), bound, strict=False))
        if job.attributes.preemptible_after is not None:
            marks += PREEMPTIBLE.marks
        if avoids := _avoids(job):
            marks.append(avoids)
        return Traits(amounts, marks)


def covering(lack: Footprint) -> Query:
    """Return the query for the jobs that need what is lacking."""
    return Query(dict(lack.amounts.items()), () if lack.hosts == ANYWHERE else [lack.hosts])


def of_form(reading: Reading) -> Query:
    """Return the query for requests that differ from that one in amounts of memory at most."""
    form: dict[Hashable, int] = {"form": reading.form.number}
    return Query(form, [reading.footprint.hosts], form)


def no_smaller(reading: Reading) -> Query:
    """Return the query for requests that are like that one, but may ask for more memory."""
    query = of_form(reading)
    return query._replace(least=dict([*query.least.items(), *reading.sizes.items()]))


def equal(reading: Reading) -> Query:
    query = no_smaller(reading)
    return query._replace(most=query.least)


def under(scopes: Iterable[Scope], query: Query) -> Query:
    """Narrow a query to the jobs that have caps in all of those scopes."""
    return query._replace(marks=[*query.marks, *scopes])


def as_wary(query: Query, job: Job) -> Query:
    """Narrow a query to the jobs that wait for the same other nodes as that one."""
    return query._replace(marks=[*query.marks, _avoids(job)])


def no_shorter(query: Query, span: float) -> Query:
    return query._replace(least={**query.least, "span": _in_order(span)})


def limited(query: Query) -> Query:
    """Narrow a query to the jobs that have a time limit."""
    return query._replace(most={**query.most, "span": _in_order(inf) - 1})


def surely_over(scope: Scope, resource: str, spare: float) -> Query:
    """Return the query for jobs under a cap that are sure to want more than that, and some."""
    least = 1 if spare == -inf else int((spare + ROUNDING) * GRAIN) + 2
    return Query({_LEAST[resource]: max(least, 1)}, [scope])


def perhaps_over(scope: Scope, resource: str, spare: float, cap: float) -> Query:
    """Return the query for jobs under a cap that may want more than is spare, but not than it."""
    least = max(int(spare * GRAIN), 0) + 1
    return Query({_MOST[resource]: least}, [scope], {_LEAST[resource]: int(cap * GRAIN) + 2})


def _avoids(job: Job) -> Hashable:
    setback = job.setback
    return ("avoids", setback.failed_on) if setback and setback.wary_until is not None else None


def _in_order(span: float) -> int:
    """Return a span's bits, which for positive numbers are in the same order."""
    bits: int = _INTEGER.unpack(_FLOAT.pack(span))[0]
    return bits
