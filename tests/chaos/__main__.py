"""A long run: python -m tests.chaos --blows 2000 --seed 1"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.chaos.blows import KINDS
from tests.chaos.checks import faults
from tests.chaos.machines import now
from tests.chaos.run import HEAD, SETUPS, run

_FAULTS_SHOWN = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--blows", type=int, default=150, help="in all, shared among the setups")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=list(SETUPS))
    parser.add_argument("--only", choices=KINDS, nargs="+", default=list(KINDS), metavar="KIND")
    parser.add_argument("--without", choices=KINDS, nargs="+", default=[], metavar="KIND")
    args = parser.parse_args()
    kinds = [kind for kind in args.only if kind not in args.without]
    began, blows, jobs, found, ahead = now(), [], [], 0, Counter()
    for number, setup in enumerate(args.setup):
        share = len(range(number, args.blows, len(args.setup)))
        directory = Path(tempfile.mkdtemp(prefix="skerry-chaos-")).resolve()
        print(f"{setup}: {share} blows, seed {args.seed}, in {directory}", flush=True)
        evidence = run(directory, setup, share, args.seed, kinds)
        blows, jobs = blows + evidence.blows, jobs + evidence.jobs
        ahead.update({word: len(evidence.moved(word)) for word in ("sent", "begun")})
        if sentences := faults(evidence):
            found += len(sentences)
            (directory / "faults").write_text("\n".join([" ".join(sys.argv[1:]), *sentences, ""]))
            kept = f"{len(sentences)} faults; the directory is kept"
            print(*sentences[:_FAULTS_SHOWN], kept, sep="\n", flush=True)
        else:
            shutil.rmtree(directory)
    _summarise(kinds, blows, jobs)
    amid = sum(blow.amid_successors for blow in blows)
    print(f"{ahead['sent']} jobs sent ahead, {ahead['begun']} begun so, {amid} blows amid them")
    print(f"{found} faults, {now() - began:.0f} s")
    return bool(found)


def _summarise(kinds, blows, jobs):
    dealt = Counter((blow.kind, blow.machine == HEAD) for blow in blows)
    print(f"\n{'blow':20}{'daemon':>8}{'agents':>8}")
    for kind in kinds:
        print(f"{kind:20}{dealt[kind, True]:8}{dealt[kind, False]:8}")
    print(f"{len(blows)} blows, {sum(blow.during_a_start for blow in blows)} during a start")
    for name, endings in ("jobs", jobs), ("attempts", [t for job in jobs for t in job["attempts"]]):
        codes = Counter((each["reason"] or {}).get("code", "completed") for each in endings)
        print(
            f"{len(endings)} {name}:", ", ".join(f"{n} {code}" for code, n in codes.most_common())
        )


sys.exit(main())
