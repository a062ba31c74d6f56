import argparse
from collections.abc import Iterator

from skerry.api.cli import _arguments, _jobspec_file, _placement_text
from skerry.api.client import Client, Json
from skerry.api.text import columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="jobspecs, placed in this order; - is stdin"
    )
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    jobspecs = {name: _jobspec_file.load(name).document for name in dict.fromkeys(args.files)}
    answer = Client(args.url).fit([jobspecs[name] for name in args.files])
    if args.json:
        _arguments.print_json(answer)
    else:
        print("\n".join(columns(_rows(args.files, answer["results"]))))
        if len(args.files) > 1:
            print(f"These {'can' if answer['fits'] else 'cannot'} run together now.")
    return 0 if answer["fits"] else 1


def _rows(names: list[str], results: list[Json]) -> Iterator[tuple[str, str, str]]:
    for name, result in zip(names, results, strict=True):
        if result["status"] == "fits":
            first, *others = _placement_text.describe(result["placement"]) or [""]
        else:
            first, others = result["reason"]["message"], []
        yield name, result["status"], first
        yield from (("", "", line) for line in others)
