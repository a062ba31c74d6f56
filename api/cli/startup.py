"""Setting up a command's own process: its environment, and its signals."""

import binascii
import os
import signal
from contextlib import suppress


def restore_environment() -> None:
    """Undo what starting this program did to the environment, which jobs are given."""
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


def survive_warning_signals() -> None:
    """Make a command that only waits for jobs outlive the signals that give them time to save.

    Its jobs get these from their instance, and its death would fail the script.
    """
    spared = [signal.SIGUSR1, signal.SIGUSR2]
    if "SKERRY_JOB_ID" in os.environ:
        spared.append(signal.SIGALRM)
        # By this name the shepherd spares it a warning that is SIGTERM or SIGINT.
        with suppress(OSError), open("/proc/self/comm", "wb") as name:  # noqa: PTH123
            name.write(b"skerry-client")
    for number in spared:
        signal.signal(number, lambda *_: None)


def _read(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}
