"""A long run: python -m tests.chaos --kills 500 --seed 1"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos.checks import faults
from tests.chaos.run import SETUPS, run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--kills", type=int, default=30, help="in all, shared among the setups")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", choices=SETUPS, action="append", help="(default: each)")
    args = parser.parse_args()
    setups = args.setup or list(SETUPS)
    passed = [
        _passes(setup, len(range(number, args.kills, len(setups))), args.seed + 1000 * number)
        for number, setup in enumerate(setups)
    ]
    return 0 if all(passed) else 1


def _passes(setup, kills, seed):
    directory, began = Path(tempfile.mkdtemp(prefix="skerry-chaos-")), time.monotonic()
    print(f"{setup}: {kills} kills, seed {seed}, in {directory} (kept if it fails)", flush=True)
    evidence = run(directory, setup, kills, seed)
    endings = Counter((job["reason"] or {}).get("code", "completed") for job in evidence.jobs)
    found = faults(evidence)
    for line in (
        _counts(evidence.tally),
        f"{len(evidence.jobs)} jobs: {_counts(endings)}",
        f"containment: {evidence.resources['enforcement']['cpus']['how']}",
        *found,
        f"{len(found)} faults, {time.monotonic() - began:.0f} s",
    ):
        print(f"  {line}", flush=True)
    if not found:
        shutil.rmtree(directory)
    return not found


def _counts(counter):
    return ", ".join(f"{count} {name}" for name, count in sorted(counter.items()))


sys.exit(main())
