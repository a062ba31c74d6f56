import argparse
from collections.abc import Iterator, Sequence

from skerry.api.cli.render import job_details
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.submit import jobspec_file, submission
from skerry.api.text import arguments, columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="jobspecs, placed in this order; - is stdin"
    )
    arguments.add_urgency(parser)
    submission.add_ties(parser)
    arguments.add_instance(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    names, jobspecs = zip(*jobspec_file.load_all(args.files), strict=True)
    client = RestClient(args.url, instance=args.instance)
    answer = client.fit(jobspecs, args.urgency, submission.ties(args))
    if args.json:
        arguments.print_json(answer)
    else:
        print("\n".join(columns(_rows(names, answer["results"]))))
        if len(names) > 1:
            print(f"These {'can' if answer['fits'] else 'cannot'} run together now.")
    return 0 if answer["fits"] else 1


def _rows(names: Sequence[str], results: list[Json]) -> Iterator[tuple[str, str, str]]:
    for name, result in zip(names, results, strict=True):
        if result["status"] == "fits":
            first, *others = job_details.placement_lines(result["placement"]) or [""]
        else:
            first, others = result["reason"]["message"], []
        yield name, result["status"], first
        yield from (("", "", line) for line in others)
