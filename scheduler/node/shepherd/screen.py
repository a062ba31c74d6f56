"""What must be known of a terminal's output to join it midway, or to leave it.

The escape sequences are those of ECMA-48 and of xterm's "Control Sequences".
"""

import re

# DEC's private modes that outlast a program, each with whether a terminal starts with it set:
# cursor keys, wrapping, the cursor, the other screen, the mouse, focus, and bracketed paste.
_USUAL = {7: True, 25: True} | dict.fromkeys(
    (1, 47, 1047, 1049, 9, 1000, 1002, 1003, 1005, 1006, 1015, 1004, 2004), False
)
_SWITCH = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])")
_LONGEST_SWITCH = 44
# A terminal answers these by typing, and the last kind overwrites the clipboard.
_QUERY = re.compile(
    rb"\x1b\[[>=?]?\d*(?:[cn]|\$p)|\x1b\[(?:>0?q|\?u|\?\d+m|1[13-9]t|2[01]t)"
    rb"|\x1b(?:\][\d;]+\?|P[+$]q[^\x1b\x07]*|\]52;[^\x1b\x07]*)(?:\x07|\x1b\\)"
)
# Colours, the keypad and the scrolling region, whose reset would move the cursor.
_PLAIN = b"\x1b[m\x1b>\x1b7\x1b[r\x1b8"


class Modes:
    """Follows the modes that output leaves a terminal in."""

    def __init__(self) -> None:
        self._changed: dict[int, bool] = {}
        self._last = b""  # A sequence may be cut in two.

    def follow(self, output: bytes | bytearray) -> None:
        text = self._last + output
        self._last = text[-_LONGEST_SWITCH:]
        for numbers, letter in _SWITCH.findall(text):
            for mode in _USUAL.keys() & map(int, filter(None, numbers.split(b";"))):
                self._changed.pop(mode, None)
                if (is_set := letter == b"h") != _USUAL[mode]:
                    self._changed[mode] = is_set

    def entering(self) -> bytes:
        """Return the output that puts a fresh terminal into these modes."""
        return b"".join(_switch(mode, is_set) for mode, is_set in self._changed.items())

    def leaving(self) -> bytes:
        """Return the output that undoes them, or none if they are the usual ones."""
        undone = [_switch(mode, not is_set) for mode, is_set in reversed(self._changed.items())]
        return b"".join([*undone, _PLAIN]) if undone else b""


def without_queries(output: bytes) -> bytes:
    return _QUERY.sub(b"", output)


def _switch(mode: int, is_set: bool) -> bytes:
    return b"\x1b[?%d%b" % (mode, b"h" if is_set else b"l")
