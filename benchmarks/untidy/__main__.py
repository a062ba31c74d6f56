"""Untidy work through a real daemon: python -m benchmarks.untidy [--python OTHER] [NAME...]

Costs and stalls are the daemon's CPU time.
"""

import argparse
import sys

from benchmarks.untidy import bulk, queue, reasons, requests, reservations

WORK = {
    work.__name__: work
    for module in (queue, reservations, reasons, requests, bulk)
    for work in module.WORK
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORK))
    parser.add_argument("--python", default=sys.executable, help="that of another install")
    options = parser.parse_args()
    for name in options.names or WORK:
        print(f"{name}: {WORK[name].__doc__}")
        for line in WORK[name](options.python):
            print(f"  {line}", flush=True)
