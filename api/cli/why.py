import argparse

from skerry.api.cli import _arguments, _job_text
from skerry.api.client import Client
from skerry.api.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=_arguments.job_id, metavar="ID")
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    job = Client(args.url).job(args.id)
    if args.json:
        _arguments.print_json({key: job[key] for key in ("id", "state", "result", "reason")})
    else:
        print(printable(_job_text.sentence(job)))
        for warning in job["warnings"] if job["state"] in ("RUN", "CLEANUP") else ():
            print(printable(f"warning: {warning}"))
    return 0
