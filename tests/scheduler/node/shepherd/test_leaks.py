"""However a part starts and ends, and whatever is said about it meanwhile, nothing stays behind."""

import os
import random
import signal
import tempfile
from pathlib import Path

import pytest

from skerry.scheduler.model.events import PartEnded
from tests.scheduler.node.rig import job, keys, task

pytestmark = pytest.mark.slow

TASKS = [
    "true",
    "exec sleep 600",
    "sleep 600 & echo left",
    "touch $SKERRY_JOB_TMPDIR/litter; exit 3",
    "head -c 2000000 /dev/zero",
    task(["no-such-program"]),
    task("true", count=3),
]
OPTIONS = [{}, {"stdin": os.devnull}, {"stdin": "/no/such/file"}, {"umask": 0o077}, {"cwd": "/no"}]


@pytest.mark.parametrize(("seed", "containment"), [(0, "off"), (1, "auto")])
def test_parts_that_are_interrupted_anywhere_end_once_and_leave_nothing(node, seed, containment):
    dice = random.Random(seed)

    def add_cleanup(plan, _):
        if dice.random() < 0.2:
            plan["cleanup"] = ["true"]

    runner = node.open(pinned=True, containment=containment, hooks=[add_cleanup]).runner
    node.run(job("true"))  # It opens what it keeps open.
    process = Path(f"/proc/{node.shepherd}")

    def descriptors():
        node.loop.run_until_complete(runner.inspect())
        return len(list((process / "fd").iterdir()))

    before, parts = descriptors(), []
    interruptions = [
        runner.stop,
        lambda key: runner.kill(key, "oom", "a note"),
        lambda key: runner.warn(key, signal.SIGUSR1),
        lambda key: runner.adopt([key], None, 1.0),
        lambda key: node.loop.run_until_complete(runner.inspect([key.job])),
    ]
    for _ in range(40):
        runner.launch(launch := job(dice.choice(TASKS), **dice.choice(OPTIONS)))
        parts += keys(launch)
        dice.choice(interruptions)(dice.choice(parts[-3:]))
    for key in parts:
        runner.stop(key)
    node.until(lambda: all(node.heard(PartEnded, key) for key in parts))

    ends = {(one.part, one.at) for one in node.reports if type(one) is PartEnded}
    assert len(ends) == len(parts) + 1  # An adoption may repeat one.
    assert (node.state / "shepherd" / "log").read_text() == ""
    assert not list(Path(tempfile.gettempdir()).iterdir())
    assert "Umask:\t0022" in (process / "status").read_text()
    node.until(lambda: not (process / "task" / process.name / "children").read_text())
    assert descriptors() <= before
