"""Who is asking, and which jobs and instances they may see and change."""

from dataclasses import dataclass

from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError, quote
from skerry.scheduler.model.job import DEFAULT_URGENCY
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import errors
from skerry.scheduler.store.codec import JobRecord, JobStatus
from skerry.scheduler.store.feed import LoggedJob
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.tokens import Tokens

AnyJob = JobRecord | JobStatus | LoggedJob  # Each has the job's id, user and parent.

CONFINED = (
    "this job goes back to a token that is revoked, or off since a restore, so its own token "
    "serves only for the job itself and within its nested instance"
)


@dataclass(slots=True)
class Caller:
    """The user behind one request, and the token that the request came with."""

    user: User
    role: Role
    instance: int = 0  # the job that owns the instance which its token is for
    job: int = 0  # whose token it has, if a job's
    attempt: int = 0  # of that job
    token: int | None = None  # the issued token that it has, or that this job goes back to
    t_expires: float | None = None
    # Set once a job's token has reached beyond its instance, so that a revocation ends the request.
    has_left_instance: bool = False

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    @property
    def within(self) -> int | None:
        """The instance whose script or job the caller may be. None for one who only attaches."""
        return self.instance if self.role is Role.USER and (self.job or self.token) else None

    def may_act_for(self, user: str) -> bool:
        """Return whether this user's jobs are the caller's to read and to cancel."""
        return self.role is Role.ADMIN or self.user.name == user

    def require_admin(self, action: str) -> None:
        """Raise ForbiddenError, which names the action, unless the caller is an admin."""
        if self.role is not Role.ADMIN:
            hint = ", and a job's token is never one" if self.job else ""
            raise errors.ForbiddenError(f"only an admin may {action}{hint}")


class Lookup:
    """The rules on who may name which job and instance, which all services share."""

    def __init__(self, reader: Reader, tokens: Tokens, private_to: str | None) -> None:
        """`private_to` is the one user of a daemon that `skerry start` runs."""
        self._reader, self._tokens, self._private_to = reader, tokens, private_to

    def any_job(self, caller: Caller, id: str) -> JobRecord:
        """Return the job with this id, whoever owns it."""
        try:
            job = self._reader.job(jobid.decode(id))
        except FormatError as error:
            raise errors.NotFoundError(str(error)) from None
        if job is None:
            raise errors.NotFoundError(f"there is no job {quote(id)}")
        if not self._may_reach(caller, job):
            raise errors.ForbiddenError(CONFINED)
        return job

    def owned_job(self, caller: Caller, id: str) -> JobRecord:
        """Return the job with this id, if the caller is its owner or an admin."""
        job = self.any_job(caller, id)
        if not caller.may_act_for(job.user):
            message = f"job {jobid.encode(job.id)} belongs to {job.user}; ask them or an admin"
            raise errors.ForbiddenError(message)
        return job

    def may_see_inside(self, caller: Caller, job: AnyJob) -> bool:
        """Return whether the job is the caller's to read and to cancel."""
        return caller.may_act_for(job.user) and self._may_reach(caller, job)

    def instance(self, caller: Caller | None, named: str | None, *, owned: bool = False) -> int:
        """Return the job that owns the instance which a request is about, or 0 for the top.

        That is the caller's own instance, unless `named` is the id of a job. With `owned`, that
        job must be the caller's. Only the open listing of resources has no caller.
        """
        own = caller.instance if caller else 0
        if caller and caller.job and not own and not self._may_leave_instance(caller):
            raise errors.ForbiddenError(CONFINED)
        if named is None:
            return own
        if caller is None:
            raise errors.UnauthenticatedError("asking about a job's instance needs a token")
        job = self.owned_job(caller, named) if owned else self.any_job(caller, named)
        if not job.attributes.nested:
            message = f"job {quote(named)} has no instance; `skerry batch` gives it one"
            raise errors.ConflictError(message)
        if own and own not in self.path_to(job.id):
            message = f"job {quote(named)} is outside the instance that this token is for"
            raise errors.ForbiddenError(message)
        return job.id

    def path_to(self, owner: int) -> list[int]:
        """Return the owners of the instances from the top down to this job's."""
        path = []
        while owner:
            path.append(owner)
            owner = self._reader.parent_of(owner)
        return path[::-1]

    def check_urgency(self, caller: Caller, urgency: int, instance: int) -> None:
        """Raise ForbiddenError unless the caller may give a job this urgency there.

        In an instance of one's own anything goes, since a job there passes nobody else's.
        """
        if urgency > DEFAULT_URGENCY and not instance and caller.user.name != self._private_to:
            caller.require_admin(f"raise urgency above {DEFAULT_URGENCY}")

    def _may_reach(self, caller: Caller, job: AnyJob) -> bool:
        """Whether the job is open to the caller's token, which a revocation may have confined."""
        if not caller.job or caller.token is None or job.id == caller.job:
            return True
        own = caller.instance
        if own and (own in (job.id, job.parent) or own in self.path_to(job.parent)):
            return True
        return self._may_leave_instance(caller)

    def _may_leave_instance(self, caller: Caller) -> bool:
        caller.has_left_instance = True
        return not self._tokens.has_lapsed(caller.token, caller.user.name)
