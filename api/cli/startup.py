"""Undoes what starting this program did to its environment, which jobs are given."""

import binascii
import os
from contextlib import suppress


def restore_environment() -> None:
    # The launcher saves here what its shell may drop or change.
    pieces: list[str] = []
    while piece := os.environ.pop(f"SKERRY_SAVED_{len(pieces) + 1}", ""):
        pieces.append(piece)
    with suppress(ValueError):
        os.environb.update(_read(binascii.a2b_base64("".join(pieces))))
    # In the C locale, Python sets this for itself (PEP 538).
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8"):
        with suppress(OSError), open("/proc/self/environ", "rb") as file:  # noqa: PTH123
            given = _read(file.read()).get(b"LC_CTYPE")
            del os.environ["LC_CTYPE"]
            if given is not None:
                os.environb[b"LC_CTYPE"] = given


def _read(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}
