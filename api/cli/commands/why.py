import argparse

from skerry.api.client.rest import RestClient
from skerry.api.text import arguments, job_text, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=arguments.job_id, metavar="ID")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    job = RestClient(args.url).job(args.id)
    if args.json:
        arguments.print_json({key: job[key] for key in ("id", "state", "result", "reason")})
    else:
        print(printable(job_text.sentence(job)))
        for warning in job["warnings"] if job["state"] in ("RUN", "CLEANUP") else ():
            print(printable(f"warning: {warning}"))
    return 0
