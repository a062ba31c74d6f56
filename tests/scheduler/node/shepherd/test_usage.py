"""CPU time and peak memory, with and without cgroups."""

import shlex

import pytest

from tests.daemon import eventually
from tests.scheduler.node.rig import job, keys, python, task

MIB = 1 << 20
BURN = "import time\nwhile time.process_time() < 0.2: pass\n"


@pytest.fixture(params=["node", "contained"])
def either(request):
    return request.getfixturevalue(request.param)


def test_cpu_time_counts_tasks_children_and_orphans(either):
    burn = shlex.join(python(BURN))
    launch = job(python(BURN), f"{burn}; (setsid {burn} &) | cat")
    either.runner.launch(launch)
    assert 0.6 <= either.usage_of(launch).cpu_seconds < 0.8


def test_a_brief_peak_is_not_missed(either):
    launch = job(python("b'x' * (80 << 20)"))
    either.runner.launch(launch)
    assert 80 < either.usage_of(launch).peak_memory / MIB < 100


def test_processes_that_hold_memory_at_once_add_up(either):
    hold = python("import time; held = b'x' * (40 << 20); print(1, flush=True); time.sleep(100)")
    launch = job(task(hold, count=3))
    either.start(launch, 3)
    either.run(job("sleep 2"))  # long enough for the shepherd to look
    either.runner.stop(*keys(launch))
    assert 120 < either.usage_of(launch).peak_memory / MIB < 160


def test_a_small_job_is_charged_neither_the_shepherds_memory_nor_the_file_cache(either, tmp_path):
    launch = job(f"head -c 30M /dev/zero > {tmp_path}/file; echo done; exec sleep 100")
    either.start(launch)

    def peak_so_far():  # nothing, if it is looked at in the middle of its exec
        (live,) = either.loop.run_until_complete(either.runner.inspect()).values()
        return live.usage.peak_memory

    seen = eventually(peak_so_far)
    either.runner.stop(*keys(launch))
    assert seen <= either.usage_of(launch).peak_memory < 8 * MIB
