import argparse
import os
import tempfile
from pathlib import Path

from skerry.api.client.rest import RestClient
from skerry.jobspec.errors import SkerryError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a new file for the copy")


def run(args: argparse.Namespace) -> int:
    # Replacing a file could destroy an earlier backup, or the daemon's own database.
    if os.path.lexists(args.file):
        raise SkerryError(f"{args.file} exists; choose another name, or remove it first")
    if not args.file.parent.is_dir():
        raise SkerryError(f"there is no directory {args.file.parent}")
    with tempfile.TemporaryDirectory(prefix=".skerry-", dir=args.file.parent) as directory:
        partial = Path(directory, "partial")
        partial.touch(mode=0o600)  # It holds users' environments.
        with partial.open("wb") as copy:
            copy.writelines(RestClient(args.url).backup())
            copy.flush()
            os.fsync(copy)
        partial.rename(args.file)
    return 0
