import argparse
from collections.abc import Iterable, Iterator
from typing import Any

from skerry.api.submit import jobspec_file
from skerry.api.text import arguments, printable
from skerry.jobspec.errors import Fault, JobspecError
from skerry.jobspec.parse import parse

_LABELS = {"errors": "error", "unsupported": "valid, but refused at submit", "warnings": "warning"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="JSON or YAML; - is stdin")
    parser.add_argument(
        "--strict-v1", action="store_true", help="accept only version 1 jobspecs (RFC 25)"
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    verdicts = [verdict for name in args.files for verdict in _judge_file(name, args.strict_v1)]
    if args.json:
        arguments.print_json({"files": verdicts})
    else:
        for verdict in verdicts:
            print("\n".join(map(printable, _lines(verdict))))
    return 0 if all(verdict["valid"] for verdict in verdicts) else 1


def _judge_file(name: str, strict_v1: bool) -> list[dict[str, Any]]:
    try:
        return [_judge(*entry, strict_v1) for entry in jobspec_file.entries(name)]
    except JobspecError as error:
        return [_verdict(name, errors=error.faults)]
    except OSError as error:
        return [_verdict(name, errors=[Fault("", f"cannot be read: {error.strerror}")])]


def _judge(name: str, data: Any, strict_v1: bool) -> dict[str, Any]:
    try:
        jobspec = parse(data, strict_v1=strict_v1)
    except JobspecError as error:
        return _verdict(name, errors=error.faults)
    return _verdict(name, unsupported=jobspec.unsupported, warnings=jobspec.warnings)


def _verdict(name: str, **faults: Iterable[Fault]) -> dict[str, Any]:
    found = {kind: [fault._asdict() for fault in faults.get(kind, ())] for kind in _LABELS}
    return {"file": name, "valid": not found["errors"], **found}


def _lines(verdict: dict[str, Any]) -> Iterator[str]:
    yield f"{verdict['file']}: {'valid' if verdict['valid'] else 'invalid'}"
    for kind, label in _LABELS.items():
        for fault in verdict[kind]:
            yield f"  {label}: {Fault(**fault)}"
