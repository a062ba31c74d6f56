"""Putting what a user wrote into a message."""

from collections.abc import Iterable

_SHOWN_LENGTH = 60
_KEY_LENGTH = 4096  # A longer key is cut, or one fault could be as large as its document.
# What other schedulers call our words. By spelling alone, "cpus" would be taken for "gpus".
_SYNONYMS = {
    "cpu": ("core", "cores"),
    "cpus": ("cores", "core"),
    "ncpus": ("cores",),
    "cmd": ("command",),
    "env": ("environment",),
    "mem": ("memory",),
    "time": ("duration",),
    "time_limit": ("duration",),
    "timeout": ("duration",),
    "walltime": ("duration",),
    "workdir": ("cwd",),
}


def quote(text: str) -> str:
    """Short, and with control characters escaped, so that it is safe in a terminal."""
    return repr(text) if len(text) <= _SHOWN_LENGTH else repr(text[:_SHOWN_LENGTH]) + "..."


def likely(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is probably a misspelling of."""
    from difflib import get_close_matches

    by_lower_case = {each.lower(): each for each in sorted(known)}
    word = word[:_SHOWN_LENGTH].lower()
    matches = [each for each in _SYNONYMS.get(word, ()) if each in by_lower_case]
    matches = matches or get_close_matches(word, by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the likely one, or else all of them."""
    known = sorted(known)
    match = likely(word, known)
    return f"did you mean {match!r}?" if match else f"expected one of: {', '.join(known)}"


def pointer_to(parent: str, *keys: str | int) -> str:
    """An RFC 6901 pointer to something inside `parent`."""
    shown = (str(key)[:_KEY_LENGTH] for key in keys)
    return parent + "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in shown)
