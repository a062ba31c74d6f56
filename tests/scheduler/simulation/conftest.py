import json

import pytest

from tests.api.fixtures import no_outside_daemon, skerry

__all__ = ["no_outside_daemon", "skerry"]


@pytest.fixture
def simulate(skerry):
    """The JSON of a simulation that must succeed, with every job in it."""

    def call(*args):
        outcome = skerry("simulate", *args, "--json", "--per-job")
        assert (outcome.returncode, outcome.stderr) == (0, "")
        return json.loads(outcome.stdout)

    return call
