import argparse
from collections.abc import Iterator, Sequence

from skerry.api.cli import _arguments, _jobspec_file, _placement_text, _submission
from skerry.api.client import Client, Json
from skerry.api.text import columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="jobspecs, placed in this order; - is stdin"
    )
    _arguments.add_urgency(parser)
    _submission.add_ties(parser)
    _arguments.add_instance(parser)
    _arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    names, jobspecs = zip(*_jobspec_file.load_all(args.files), strict=True)
    client = Client(args.url, instance=args.instance)
    answer = client.fit(jobspecs, args.urgency, _submission.ties(args))
    if args.json:
        _arguments.print_json(answer)
    else:
        print("\n".join(columns(_rows(names, answer["results"]))))
        if len(names) > 1:
            print(f"These {'can' if answer['fits'] else 'cannot'} run together now.")
    return 0 if answer["fits"] else 1


def _rows(names: Sequence[str], results: list[Json]) -> Iterator[tuple[str, str, str]]:
    for name, result in zip(names, results, strict=True):
        if result["status"] == "fits":
            first, *others = _placement_text.describe(result["placement"]) or [""]
        else:
            first, others = result["reason"]["message"], []
        yield name, result["status"], first
        yield from (("", "", line) for line in others)
