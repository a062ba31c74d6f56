"""Every way in: the REST server, the command line, and the Python client, which is exported here.

Only the names in `__all__` are public. They load on first use, so that a command starts quickly.
"""

TYPE_CHECKING = False  # as typing's, which takes milliseconds to import
if TYPE_CHECKING:
    from skerry.api.client.executor import Executor, JobFailedError, JobFuture
    from skerry.api.client.public import Client, Events
    from skerry.api.client.results import (
        Amount,
        Attempt,
        Caller,
        Event,
        Failure,
        Instance,
        Job,
        KeptFile,
        Node,
        Placement,
        Port,
        Process,
        Queue,
        Reason,
        Resources,
        Status,
        Trial,
        Usage,
    )
    from skerry.api.client.transport import RefusedError, UnreachableError
    from skerry.jobspec.builder import build
    from skerry.jobspec.errors import SkerryError

__all__ = [
    "Amount",
    "Attempt",
    "Caller",
    "Client",
    "Event",
    "Events",
    "Executor",
    "Failure",
    "Instance",
    "Job",
    "JobFailedError",
    "JobFuture",
    "KeptFile",
    "Node",
    "Placement",
    "Port",
    "Process",
    "Queue",
    "Reason",
    "RefusedError",
    "Resources",
    "SkerryError",
    "Status",
    "Trial",
    "UnreachableError",
    "Usage",
    "build",
]

_HOMES = (
    "jobspec.errors",
    "jobspec.builder",
    "api.client.transport",
    "api.client.results",
    "api.client.public",
    "api.client.executor",
)

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for home in _HOMES if name in __all__ else ():
            if value := getattr(import_module(f"skerry.{home}"), name, None):
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
