"""Stdin's rate, a terminal's echo, and what stdin adds to `run`: python -m benchmarks.channel"""

import os
import pty
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

from benchmarks.rig import TOKEN, scratch, serving
from benchmarks.rounds import medians, milliseconds, report

SKERRY = [sys.executable, "-m", "skerry.api.cli"]
MEGABYTES = 1024
KEYS = 500


def rate(command: Sequence[str], source: str) -> float:
    """Megabytes a second, through a pipe into a checksum."""
    start = time.perf_counter()
    with subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as cat:
        said = subprocess.check_output([*command, "cksum"], stdin=cat.stdout)
    seconds = time.perf_counter() - start
    assert said.split() == subprocess.check_output(["cksum", source]).split()[:2], said
    return MEGABYTES / seconds


def echo(command: Sequence[str]) -> list[float]:
    """Milliseconds from each key until a program in raw mode has sent it back."""
    master, slave = pty.openpty()
    program = ["sh", "-c", f"stty raw -echo; echo up; exec dd bs=1 count={KEYS} status=none"]
    with subprocess.Popen([*command, *program], stdin=slave, stdout=slave):
        shown, samples = b"", []
        while not shown.endswith(b"up\n"):
            shown += os.read(master, 100)
        for _ in range(KEYS):
            time.sleep(0.005)
            start = time.perf_counter()
            os.write(master, b"k")
            assert os.read(master, 1) == b"k"
            samples.append(1000 * (time.perf_counter() - start))
    os.close(master)
    os.close(slave)
    return samples


def run_with(stdin: int) -> float:
    return milliseconds(
        lambda: subprocess.run([*SKERRY, "run", "true"], stdin=stdin, check=True), 7
    )


def main() -> None:
    with serving() as daemon, scratch() as directory:
        os.environ |= {"SKERRY_URL": f"http://127.0.0.1:{daemon.port}", "SKERRY_TOKEN": TOKEN}
        with (source := directory / "input").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(MEGABYTES))
        subprocess.run([*SKERRY, "run", "cat"], input=b"warm", capture_output=True, check=True)
        before = daemon.megabytes()
        rates = {
            "a pipe": lambda: rate([], str(source)),
            "skerry run": lambda: rate([*SKERRY, "run"], str(source)),
        }
        report("MB a second of stdin", medians(rates, 3), "a pipe")
        report("the daemon's MB", {"before": before, "peak": daemon.peak_megabytes()}, "before")

        for name, command in ("a terminal", []), ("skerry run --pty", [*SKERRY, "run", "--pty"]):
            cuts = statistics.quantiles(echo(command), n=100)
            report(f"ms for an echo: {name}", {"median": cuts[49], "99th percentile": cuts[98]})

        (_, terminal), (pipe, writing) = pty.openpty(), os.pipe()
        os.write(writing, b"never read\n")
        starts = {
            "/dev/null": lambda: run_with(subprocess.DEVNULL),
            "a terminal": lambda: run_with(terminal),
            "a pipe with a line": lambda: run_with(pipe),
        }
        report("ms for `skerry run true`, by its stdin", medians(starts), "/dev/null")


if __name__ == "__main__":
    main()
