"""The attributes that tie a job to others: dependencies, retries, and an instance of its own.

Most faults here are refusals to honour rather than errors. A jobspec stored by an older release
may hold anything in these keys, and it must still be read.
"""

import math
from typing import Any

from skerry.jobspec import jobid, limits
from skerry.jobspec.errors import FormatError, JobspecError, quote, suggestion
from skerry.jobspec.model import Nested, Retry, Task
from skerry.jobspec.notes import Notes

JOB_SCHEMES = ("afterok", "afternotok", "afterany", "afterstart", "afterexcept")
SCHEMES = (*JOB_SCHEMES, "singleton", "begin-time")
RETRY_CAUSES = ("failure", "node-loss", "timeout")
IN_SAME_CALL = "#"  # begins a reference to other jobs of one submission

_SYSTEM = "/attributes/system"
_OLD_SCHEMES = {"after": "afterstart"}
_LAST_TIME = 2**37  # in the year 6325
# These tune Flux's broker. Its others change the instance's size, or what is run in it.
_BROKER_SETTINGS = {"-S", "--setattr", "-c", "--config-path", "--conf", "-o", "--broker-opts"}
_BROKER_FLAGS = {"-v", "--verbose"}
_WITH_VALUES = _BROKER_SETTINGS | {"-s"}  # That is refused, but a stored job may have it.


def read_dependencies(entries: list[Any], notes: Notes) -> tuple[tuple[str, str], ...]:
    found = []
    for index, entry in enumerate(entries):
        pointer = f"{_SYSTEM}/dependencies/{index}"
        scheme, value = _OLD_SCHEMES.get(entry["scheme"], entry["scheme"]), entry["value"]
        # Flux's own command line writes this one value as a number.
        if not isinstance(value, str) and scheme != "begin-time":
            raise JobspecError.at(f"{pointer}/value", "expected a string; put it in quotes")
        if scheme not in SCHEMES:
            hint = suggestion(scheme, SCHEMES)
            notes.cannot_honour(pointer, f"the dependency {quote(scheme)} is not supported; {hint}")
        elif fault := _fault_in(scheme, str(value)):
            notes.cannot_honour(f"{pointer}/value", fault)
        else:
            notes.refuse_unknown(pointer, entry, ("scheme", "value"))
        found.append((scheme, str(value)))
    return tuple(found)


def _fault_in(scheme: str, value: str) -> str | None:
    if scheme == "begin-time":
        try:
            moment = float(value)
        except ValueError:
            moment = math.nan
        if not 0 <= moment < _LAST_TIME:
            return f"expected seconds since 1970, not {quote(value)}"
    elif scheme == "singleton" and value:
        return "it goes by the job's name, and takes no value"
    elif scheme in JOB_SCHEMES and not value.startswith(IN_SAME_CALL):
        try:
            jobid.decode(value)
        except FormatError as error:
            return str(error)
    return None


def read_retry(system: dict[str, Any], notes: Notes) -> Retry:
    times, causes = system.get("retries", 0), system.get("retry-on", list(Retry().on))
    if type(times) not in (int, float) or not 0 <= times <= limits.RETRIES or times % 1:
        wanted = f"expected a whole number from 0 to {limits.RETRIES:,}"
        notes.cannot_honour(f"{_SYSTEM}/retries", wanted)
        return Retry()
    if not isinstance(causes, list) or any(cause not in RETRY_CAUSES for cause in causes):
        notes.cannot_honour(f"{_SYSTEM}/retry-on", f"expected a list of {', '.join(RETRY_CAUSES)}")
        return Retry()
    delay = system.get("retry-delay", Retry().delay)
    if type(delay) not in (int, float) or not 0 <= delay <= limits.RETRY_DELAY:
        wanted = f"expected a number of seconds from 0 to {limits.RETRY_DELAY:,}"
        notes.cannot_honour(f"{_SYSTEM}/retry-delay", wanted)
        return Retry()
    for key in "retry-on", "retry-delay":
        if key in system and "retries" not in system:
            notes.cannot_honour(f"{_SYSTEM}/{key}", "needs 'retries', to say how often")
    return Retry(int(times), tuple(dict.fromkeys(causes)), delay)


def read_period(system: dict[str, Any], key: str, notes: Notes) -> float | None:
    written = system[key]
    if type(written) in (int, float) and 0 <= written <= limits.DURATION:
        return float(written)
    notes.cannot_honour(f"{_SYSTEM}/{key}", "expected a number of seconds, such as 30")
    return None


def read_on_end(command: object, notes: Notes) -> str | None:
    if isinstance(command, str) and command.strip():
        return command
    notes.cannot_honour(f"{_SYSTEM}/on-end", "expected a shell command, as text")
    return None


def read_nesting(
    asked: object, tasks: tuple[Task, ...], notes: Notes
) -> tuple[Nested | None, tuple[Task, ...]]:
    """Return the kind of instance that the job owns, if any, and then its one task."""
    command = tasks[0].command
    kind: Nested | None = "skerry" if asked is True else None
    if not isinstance(asked, bool):
        notes.cannot_honour(f"{_SYSTEM}/nested", "expected true or false")
    if starts_flux_instance(command):
        kind, command = "flux", _flux_script(command, notes)
    if kind is None:
        return None, tasks
    if len(tasks) > 1:
        notes.cannot_honour("/tasks", "an instance runs one script, so give one task entry")
    return kind, (tasks[0]._replace(command=command, per="total", count=1, resource=None),)


def read_waiting(system: dict[str, Any], nested: Nested | None, notes: Notes) -> bool:
    """Return whether the jobs that a script leaves are awaited. Flux cancels them."""
    if "no-wait" in system and not isinstance(system["no-wait"], bool):
        notes.cannot_honour(f"{_SYSTEM}/no-wait", "expected true or false")
    elif "no-wait" in system and not nested:
        notes.cannot_honour(f"{_SYSTEM}/no-wait", "needs 'nested': it is about an instance's jobs")
    return nested == "skerry" and system.get("no-wait") is not True


def starts_flux_instance(command: tuple[str, ...]) -> bool:
    return command[0].rpartition("/")[2] == "flux" and command[1:2] in (("broker",), ("start",))


def _flux_script(command: tuple[str, ...], notes: Notes) -> tuple[str, ...]:
    rest, pointer = command[2:], "/tasks/0/command"
    while rest and rest[0].startswith("-"):
        option, rest = rest[0], rest[2 if rest[0] in _WITH_VALUES else 1 :]
        if option == "--":
            break
        name = option.partition("=")[0] if option.startswith("--") else option[:2]
        if name in _BROKER_SETTINGS or name in _BROKER_FLAGS:
            notes.warn(pointer, f"Flux's option {quote(option)} has no effect")
        else:
            notes.cannot_honour(pointer, f"Flux's option {quote(option)} is not supported")
    if not rest or not rest[0]:
        notes.cannot_honour(pointer, f"'flux {command[1]}' needs a script: it has no terminal here")
        return command
    # As in Flux, a lone argument may be a line for the shell.
    return ("/bin/sh", "-c", rest[0]) if len(rest) == 1 and " " in rest[0] else rest
