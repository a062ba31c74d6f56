"""Flux's formats: jobspec, R, idset, hostlist, durations, constraints and job ids.

The names below load on first use, so that a command that only needs a job id starts quickly.
"""

TYPE_CHECKING = False  # as typing's, which takes milliseconds to import
if TYPE_CHECKING:
    from skerry.jobspec.builder import build
    from skerry.jobspec.errors import JobspecError, SkerryError
    from skerry.jobspec.model import Jobspec
    from skerry.jobspec.parser import load, parse
    from skerry.jobspec.validator import schema

__all__ = ["Jobspec", "JobspecError", "SkerryError", "build", "load", "parse", "schema"]

_HOMES = {
    "Jobspec": "model",
    "JobspecError": "errors",
    "SkerryError": "errors",
    "build": "builder",
    "load": "parser",
    "parse": "parser",
    "schema": "validator",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
