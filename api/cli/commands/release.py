import argparse

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    release = _release_named if args.ids else RestClient.release
    return selection.change_waiting(args, "released", release, among="held")


def _release_named(client: RestClient, job_id: str) -> Json:
    """Confirming a restored job leaves a hold that it had before, which --all must not undo."""
    job = client.release(job_id)
    return client.release(job_id) if job["urgency"] == 0 and job["state"] != "INACTIVE" else job
