"""`fetch`, which brings back the files that a job has kept."""

import argparse
from functools import partial
from pathlib import Path

from skerry.api.client.download import download
from skerry.api.client.rest import RestClient
from skerry.api.text import columns, printable, say
from skerry.api.text.arguments import JOB, JSON, Option, command, one_of, print_json
from skerry.api.text.job_text import timestamp
from skerry.jobspec import size
from skerry.jobspec.errors import SkerryError


@command(
    JOB,
    Option("directory DIRECTORY", "made if it is missing (default: here)", nargs="?", default="."),
    one_of(Option("--list", "list them; write nothing"), JSON.with_help("the same, as JSON")),
)
def fetch(args: argparse.Namespace) -> None:
    client = RestClient(args.url, on_outage=say)
    if args.json:
        print_json(client.files(args.id))
    elif args.list:
        files = client.files(args.id)["files"]
        rows = [
            (size.describe(f["size"]), timestamp(f["mtime"]), f["node"], f["path"]) for f in files
        ]
        print("\n".join(columns([("SIZE", "MODIFIED", "NODE", "PATH"), *rows])))
    else:
        path = None
        for path in download(client, args.id, Path(args.directory), partial(_warn, args.id)):
            print(printable(str(path)))
        if path is None:
            raise SkerryError(f"job {args.id} has kept no files")


def _warn(job_id: str, warning: str) -> None:
    say(f"warning: {job_id}: {warning}")
