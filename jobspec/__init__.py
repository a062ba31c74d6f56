"""Flux's formats: jobspec, R, idset, hostlist, durations, constraints and job ids.

The names below load on first use, so that a command that only needs a job id starts quickly.
"""

import sys

TYPE_CHECKING = False  # as typing's, which takes milliseconds to import
if TYPE_CHECKING:
    from skerry.jobspec.build import build
    from skerry.jobspec.errors import JobspecError, SkerryError
    from skerry.jobspec.model import Jobspec
    from skerry.jobspec.parse import load, parse
    from skerry.jobspec.validator import schema

__all__ = ["Jobspec", "JobspecError", "SkerryError", "build", "load", "parse", "schema"]

_HOMES = {
    "Jobspec": "model",
    "JobspecError": "errors",
    "SkerryError": "errors",
    "build": "build",
    "load": "parse",
    "parse": "parse",
    "schema": "validator",
}


class _Package(type(sys)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the modules `parse` and `build` must not hide the functions of those names.
        if name not in _HOMES or not isinstance(value, type(sys)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
