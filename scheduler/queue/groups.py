"""Jobs that start together. While all of them are ready, one stand-in waits in line for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from skerry.jobspec.model import Request
from skerry.scheduler.model.job import Job, Together, plain_job


@dataclass(slots=True)
class _Group:
    members: dict[int, Job] = field(default_factory=dict)  # the active ones, oldest first
    ready: set[int] = field(default_factory=set)
    stand_in: Job | None = None


def joint_request(requests: Sequence[Request], together: Together) -> Request:
    return Request((), members=tuple(requests), same_node=together == "same-node")


class Groups:
    """One instance's groups, by the id of their submission."""

    def __init__(self) -> None:
        self._groups: dict[int, _Group] = {}
        self._own: set[int] = set()  # The others are shared with a copy, until they change.

    def copy(self) -> "Groups":
        twin = Groups()
        twin._groups, self._own = self._groups.copy(), set()
        return twin

    def substitute(self, job: Job, double: Job) -> None:
        group = self._groups.get(job.attributes.submission_id)
        if group and group.members.get(job.id) is job:
            self._to_change(job).members[job.id] = double

    def join(self, job: Job) -> None:
        self._to_change(job).members[job.id] = job

    def leave(self, job: Job) -> Job | None:
        """Remove a member. Return the stand-in if the others were waiting only for this one."""
        group = self._to_change(job)
        del group.members[job.id]
        if not group.members:
            del self._groups[job.attributes.submission_id]
            self._own.remove(job.attributes.submission_id)
            return None
        return _complete(group)

    def ready(self, job: Job) -> Job | None:
        """Mark a member as ready. Return the stand-in if it was the last."""
        group = self._to_change(job)
        group.ready.add(job.id)
        return _complete(group)

    def unready(self, job: Job) -> Job | None:
        """Undo `ready`. Return the stand-in if there was one."""
        group = self._to_change(job)
        group.ready.remove(job.id)
        stand_in, group.stand_in = group.stand_in, None
        return stand_in

    def start(self, stand_in: Job) -> list[Job]:
        """Return the members, which no longer wait."""
        group = self._to_change(stand_in)
        group.ready.clear()
        group.stand_in = None
        return list(group.members.values())

    def members_with(self, job: Job) -> list[Job]:
        group = self._groups.get(job.attributes.submission_id)
        return list(group.members.values()) if group else []

    def stand_in_for(self, job: Job) -> Job | None:
        return self._groups[job.attributes.submission_id].stand_in

    def first_unready(self, job: Job) -> Job:
        group = self._groups[job.attributes.submission_id]
        return next(member for member in group.members.values() if member.id not in group.ready)

    def _to_change(self, job: Job) -> _Group:
        if (key := job.attributes.submission_id) not in self._own:
            group = self._groups.get(key) or _Group()
            self._groups[key] = _Group(group.members.copy(), group.ready.copy(), group.stand_in)
            self._own.add(key)
        return self._groups[key]


def _complete(group: _Group) -> Job | None:
    if len(group.ready) < len(group.members):
        return None
    members = list(group.members.values())
    first, requests = members[0], [member.request for member in members]
    longest = max(member.span or inf for member in members)
    request = joint_request(requests, first.attributes.together or "anywhere")
    duration, urgency = 0 if longest == inf else longest, min(each.urgency for each in members)
    attributes = first.attributes._replace(grace=None)
    group.stand_in = plain_job(first.id, request, duration, first.t_submit, urgency, attributes)
    return group.stand_in
