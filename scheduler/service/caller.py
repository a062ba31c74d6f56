"""Who is asking, and what their role allows."""

from dataclasses import dataclass

from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service.errors import ForbiddenError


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
        """Whether this user's jobs are the caller's to read and to cancel."""
        return self.role is Role.ADMIN or self.user.name == user

    def require_admin(self, action: str) -> None:
        """Raise ForbiddenError, which names the action, unless the caller is an admin."""
        if self.role is not Role.ADMIN:
            hint = ", and a job's token is never one" if self.job else ""
            raise ForbiddenError(f"only an admin may {action}{hint}")
