"""A job's or a task's environment."""

from typing import Any

from skerry.jobspec.errors import JobspecError
from skerry.jobspec.wording import pointer_to, quote

SECRET_VARIABLES = frozenset({"SKERRY_TOKEN", "SKERRY_JOIN_TOKEN"})


def clean_environment(variables: dict[str, Any], pointer: str) -> None:
    """Checks the names, and removes Skerry's own secrets in place: they are never stored."""
    if "" in variables or "=" in "".join(variables):
        name = next(name for name in variables if not name or "=" in name)
        raise JobspecError.at(
            pointer_to(pointer, name), f"{quote(name)} cannot be the name of a variable"
        )
    for name in SECRET_VARIABLES:
        variables.pop(name, None)
