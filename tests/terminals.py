"""A command on a real pseudo-terminal, as a user at a keyboard would have it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from tests.daemon import SKERRY

CTRL_C, CTRL_D, CTRL_Z, DETACH = "\x03", "\x04", "\x1a", "\x1c"
BASH = ["env", "PS1=ready> ", "bash", "--norc", "--noprofile"]


class Session:
    """`skerry ARGS`, or any `command`, as the leader of a new terminal's session."""

    def __init__(self, daemon, *args, command=None, env=None, size=(30, 100)):
        self._master, self._slave = os.openpty()
        self.resize(*size)
        self.modes_at_first = self.modes
        self.shown, self._unmatched = "", ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *(command or SKERRY), *map(str, args)],
            env=daemon.env | {"TERM": "xterm", "SHELL": "/bin/sh"} | (env or {}),
            cwd=daemon.directory,
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def modes(self):
        return termios.tcgetattr(self._slave)

    @property
    def is_raw(self):
        return not self.modes[3] & termios.ISIG

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern, timeout=30):
        """The first match in what has been shown since the last one."""
        deadline = time.monotonic() + timeout
        while not (found := re.search(pattern, self._unmatched)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self._unmatched[-2000:]!r}"
            self._read(0.1)
        self._unmatched = self._unmatched[found.end() :]
        return found

    def ask(self, line, pattern):
        self.type(f"{line}\r")
        return self.expect(pattern)

    def wait(self):
        """The exit code, once all has been shown."""
        deadline = time.monotonic() + 30
        while self._read(0.02) or self.process.poll() is None:
            assert time.monotonic() < deadline, f"it still runs: {self.shown[-2000:]!r}"
        self._read(0)
        return self.process.returncode

    def _read(self, seconds):
        if not select.select([self._master], [], [], seconds)[0]:
            return False
        text = os.read(self._master, 1 << 16).decode(errors="replace")
        self.shown += text
        self._unmatched += text
        return True
