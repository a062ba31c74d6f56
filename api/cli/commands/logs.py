import argparse
from functools import partial

from skerry.api.cli.attach import STDERR, STDOUT, copy_output, together
from skerry.api.client.rest import RestClient, StreamName
from skerry.api.text import job_warnings, say
from skerry.api.text.arguments import job_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=job_id, metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")
    only = parser.add_mutually_exclusive_group()
    for stream in ("stdout", "stderr"):
        only.add_argument(
            f"--{stream}",
            dest="only",
            action="store_const",
            const=stream,
            help=f"print only the job's {stream}, on stdout",
        )


def run(args: argparse.Namespace) -> int:
    client = RestClient(args.url, on_outage=say)
    streams: dict[StreamName, int] = (
        {args.only: STDOUT} if args.only else {"stdout": STDOUT, "stderr": STDERR}
    )
    redirected = []

    def copy(stream: StreamName) -> None:
        if elsewhere := copy_output(client, args.id, stream, streams[stream], args.follow):
            redirected.append(stream)
            say(elsewhere)

    if args.follow:
        together(*(partial(copy, stream) for stream in streams))
    else:
        for stream in streams:
            copy(stream)
    job_warnings.on_stderr.of_jobs([client.job(args.id)])  # Some output may be missing.
    return 1 if len(redirected) == len(streams) else 0
