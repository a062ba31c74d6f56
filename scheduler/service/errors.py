"""The ways in which a service refuses a request.

Services also let through the errors of `model.submission` and `model.errors`, and `JobspecError`.
"""

from collections.abc import Sequence

from skerry.jobspec.errors import SkerryError


class InvalidError(SkerryError):
    """The request makes no sense, because of the named parameter if there is one."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class UnauthenticatedError(SkerryError):
    """The request needs a valid token, and has none."""


class ForbiddenError(SkerryError):
    """The caller may not do this. In a request about many jobs, `jobs` are those at fault."""

    def __init__(self, message: str, jobs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.jobs = jobs


class NotFoundError(SkerryError):
    """The request names something that does not exist."""


class ConflictError(SkerryError):
    """The job, node or instance is in no state for this request."""


class NotApplicableError(ConflictError):
    """The job is in no state for the change. A selection by tag passes such jobs over."""


class TooManyError(SkerryError):
    """The caller, or all callers together, have as much open as is allowed."""


class BusyError(SkerryError):
    """The daemon has no room for the request now, and will have soon."""
