"""The commands that try jobspec files without submitting them: `validate` and `fit`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from skerry.api.cli.render import job_details
from skerry.api.client.rest import RestClient
from skerry.api.submit import jobspec_file, submission
from skerry.api.text import arguments, print_table, printable
from skerry.api.text.arguments import INSTANCE, JSON, URGENCY, Option, command
from skerry.jobspec.errors import Fault, JobspecError
from skerry.jobspec.parser import parse

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import TrialView

_LABELS = {"errors": "error", "unsupported": "valid, but refused at submit", "warnings": "warning"}
_Verdict = tuple[str, Mapping[str, Iterable[Fault]]]  # a jobspec's label, and its faults by kind


@command(
    Option("files FILE", "each a jobspec or a list of them, JSON or YAML; - is stdin", nargs="+"),
    Option("--strict-v1", "accept only version 1 jobspecs (RFC 25)"),
    JSON,
)
def validate(args: argparse.Namespace) -> int:
    verdicts = [verdict for name in args.files for verdict in _verdicts(name, args.strict_v1)]
    if args.json:
        arguments.print_json({"files": list(map(_as_json, verdicts))})
    for name, faults in () if args.json else verdicts:
        print(printable(f"{name}: {'invalid' if 'errors' in faults else 'valid'}"))
        for kind, label in _LABELS.items():
            for fault in faults.get(kind, ()):
                print(printable(f"  {label}: {fault}"))
    return int(any("errors" in faults for _, faults in verdicts))


def _verdicts(name: str, strict_v1: bool) -> Iterator[_Verdict]:
    try:
        entries = jobspec_file.entries(name)
    except JobspecError as error:
        yield name, {"errors": error.faults}
    except OSError as error:
        yield name, {"errors": [Fault("", f"cannot be read: {error.strerror}")]}
    else:
        for label, data in entries:
            try:
                jobspec = parse(data, strict_v1=strict_v1)
                yield label, {"unsupported": jobspec.unsupported, "warnings": jobspec.warnings}
            except JobspecError as error:
                yield label, {"errors": error.faults}


def _as_json(verdict: _Verdict) -> Mapping[str, object]:
    name, faults = verdict
    found = {kind: [fault._asdict() for fault in faults.get(kind, ())] for kind in _LABELS}
    return {"file": name, "valid": "errors" not in faults, **found}


@command(
    Option("files FILE", "jobspecs or lists of them, placed in this order; - is stdin", nargs="+"),
    URGENCY,
    *submission.GROUPING,
    INSTANCE,
    JSON,
)
def fit(args: argparse.Namespace) -> int:
    names, jobspecs = zip(*jobspec_file.load_all(args.files), strict=True)
    client = RestClient(args.url, instance=args.instance)
    answer = client.fit(jobspecs, args.urgency, **submission.grouping(args))
    if args.json:
        arguments.print_json(answer)
    else:
        print_table(_fit_rows(names, answer["results"]))
        if len(names) > 1:
            print(f"These {'can' if answer['fits'] else 'cannot'} run together now.")
    return 0 if answer["fits"] else 1


def _fit_rows(names: Sequence[str], results: list[TrialView]) -> Iterator[tuple[str, str, str]]:
    for name, result in zip(names, results, strict=True):
        if result["status"] != "fits" and result["reason"]:
            lines = [result["reason"]["message"]]
        else:
            lines = job_details.placement_lines(result["placement"] or []) or [""]
        yield name, result["status"], lines[0]
        yield from (("", "", line) for line in lines[1:])
