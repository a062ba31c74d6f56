"""Joining a terminal's output midway, and leaving it."""

import pytest

from skerry.scheduler.node.shepherd.screen import Modes, without_queries


@pytest.mark.parametrize("size", [1, 3, 100])
def test_modes_are_followed_wherever_the_output_is_cut(size):
    output = b"a\x1b[?1049h\x1b[?25l\x1b[?1000;2004h\x1b[?12h\x1b[?2004lb"
    modes = Modes()
    for start in range(0, len(output), size):
        modes.follow(output[start : start + size])
    assert modes.entering() == b"\x1b[?1049h\x1b[?25l\x1b[?1000h"
    assert modes.leaving().startswith(b"\x1b[?1000l\x1b[?25h\x1b[?1049l")

    modes.follow(modes.leaving())
    assert modes.entering() == modes.leaving() == b""


def test_what_is_shown_again_asks_the_terminal_nothing():
    queries = b"[c", b"[>c", b"[6n", b"[?2026$p", b"[18t", b"]11;?\x07", b"P+q544e\x1b\\"
    kept = b"\x1b[1;31mred\x1b[2J\x1b[5;3H\x1b]0;title\x07\x1b[22;0;0t"
    assert without_queries(b"\x1b" + (kept + b"\x1b").join(queries)) == kept * (len(queries) - 1)
