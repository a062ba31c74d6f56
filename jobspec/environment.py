"""A job's or a task's environment.

A *default* is a variable that Skerry sets for a task unless the user has. It fits that task alone,
so it must not pass for the user's word in a job submitted from there. The task's defaults are
therefore listed, with their values, in one more variable. One that has changed since is the user's.
"""

from collections.abc import Mapping
from typing import Any

from skerry.jobspec.errors import JobspecError
from skerry.jobspec.wording import pointer_to, quote

SECRET_VARIABLES = frozenset({"SKERRY_TOKEN", "SKERRY_JOIN_TOKEN"})
_DEFAULTS = "SKERRY_DEFAULTS"


def clean_environment(variables: dict[str, Any], pointer: str) -> None:
    """Checks the names, and removes Skerry's own secrets in place: they are never stored."""
    if "" in variables or "=" in "".join(variables):
        name = next(name for name in variables if not name or "=" in name)
        raise JobspecError.at(
            pointer_to(pointer, name), f"{quote(name)} cannot be the name of a variable"
        )
    for name in SECRET_VARIABLES:
        variables.pop(name, None)


def as_defaults(values: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment, for it to have those of the values that it lacks."""
    added = {name: value for name, value in values.items() if name not in environment}
    if added:
        listed = " ".join(_entry(*each) for each in added.items())
        added[_DEFAULTS] = f"{environment.get(_DEFAULTS, '')} {listed}".lstrip()
    return added


def without_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy, with only what the user has said."""
    said = dict(environment)
    for entry in said.pop(_DEFAULTS, "").split(" "):
        name = entry.partition("=")[0]
        if name in said and _entry(name, said[name]) == entry:
            del said[name]
    return said


def _entry(name: str, value: str) -> str:
    return f"{name}={value.replace(' ', '%20')}"
