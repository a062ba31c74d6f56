import argparse

from skerry.api.cli import _arguments
from skerry.api.client import Client
from skerry.api.text import render_resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_instance(parser)
    forms = parser.add_mutually_exclusive_group()
    _arguments.add_json(forms)
    forms.add_argument("--format", choices=("R", "jgf"), help="print one of Flux's formats")


def run(args: argparse.Namespace) -> int:
    listing = Client(args.url, instance=args.instance).resources(args.format)
    if args.json or args.format:
        _arguments.print_json(listing)
    else:
        print(render_resources(listing), end="")
    return 0
