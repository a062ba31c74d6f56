"""The names under which a job asks for TCP ports."""

import re

from skerry.jobspec import limits
from skerry.jobspec.notes import Notes

_POINTER = "/attributes/system/ports"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


def is_port_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def port_variable(name: str) -> str:
    return f"SKERRY_PORT_{name.upper().replace('-', '_')}"


def read_ports(names: object, notes: Notes) -> tuple[str, ...]:
    if not isinstance(names, list) or len(names) > limits.PORTS:
        notes.cannot_honour(_POINTER, f"expected a list of at most {limits.PORTS} names")
        return ()
    by_variable: dict[str, str] = {}
    for index, name in enumerate(names):
        if not is_port_name(name):
            why = "expected a name, such as web: a letter, then up to 63 letters, digits, - or _"
            notes.cannot_honour(f"{_POINTER}/{index}", why)
        elif (other := by_variable.setdefault(port_variable(name), name)) != name:
            why = f"{other!r} and {name!r} would both be in {port_variable(name)}"
            notes.cannot_honour(f"{_POINTER}/{index}", why)
    return tuple(by_variable.values())
