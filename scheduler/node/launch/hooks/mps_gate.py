"""A prefix for a task's command, which holds the task back until MPS is ready for it."""

from pathlib import Path

# Becomes the task once the path $2 exists, or is gone if $1 is "!". The file $3 may say why not.
# Unlike dash, bash passes on variables of any name; with -p and --norc it obeys none of them.
_GATE = (
    "/bin/bash",
    "--norc",
    "-pc",
    '(n=0; until test $1 -e "$2"; do'
    ' if [ -s "$3" ]; then command -p cat "$3"; exit 1; fi;'
    ' if ((++n > 1500)); then echo "skerry: MPS did not get ready"; exit 1; fi;'
    ' command -p sleep 0.02; done) >&2 || exit 126; shift 3; exec -- "$@"',
    "skerry",
)


def until_ready(directory: Path) -> list[str]:
    """The directory is a control daemon's."""
    return [*_GATE, "", str(directory / "ready"), str(directory / "failed")]


def until_gone(directory: Path) -> list[str]:
    return [*_GATE, "!", str(directory), ""]


def gate_of(argv: list[str]) -> list[str]:
    """The words at the start of a task's command that wait for MPS, which belong on the host."""
    if tuple(argv[: len(_GATE)]) != _GATE:
        return []
    own = len(_GATE) + 3
    return argv[:own] + gate_of(argv[own:])
