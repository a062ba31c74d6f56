"""Python's output appears as it is printed, and the lines of several writers stay whole."""

import shlex
import sys
from collections import Counter

import pytest

from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually

pytestmark = pytest.mark.slow

PYTHON = sys.executable, "-S", "-c"
# Each line is written in six pieces.
CHATTER = """
import sys
for n in range(2000):
    print("line", n, "ends", file=sys.stderr if n % 2 else sys.stdout)
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE, "--nodes", 2]) as one:
        one.env.pop("PYTHONUNBUFFERED", None)
        yield one


def chatter(writers):
    return Counter({f"line {n} ends": writers for n in range(2000)})


@pytest.mark.parametrize("tasks", [1, 2, 9])
def test_a_line_and_a_prompt_appear_while_the_job_runs(daemon, tasks):
    program = "import time; print('hello'); print('> ', end=''); time.sleep(600)"
    job = daemon.submit({"command": [*PYTHON, program], "tasks": tasks})

    eventually(lambda: len(daemon.stdout(job)) == len("hello\n> ") * tasks)

    assert daemon.stdout(job).count("hello\n") == tasks
    daemon.cancel(job)


@pytest.mark.parametrize("tasks", [2, 9])
def test_an_unfinished_last_line_is_kept_as_it_is(daemon, tasks):
    assert daemon.run({"command": ["printf", "x"], "tasks": tasks}) == "x" * tasks


@pytest.mark.parametrize("layout", [["-n4"], ["-n12"], ["-N2", "-n2"]], ids=" ".join)
def test_the_lines_of_several_tasks_stay_whole(daemon, layout):
    done = daemon.cli("run", *layout, *PYTHON, CHATTER)

    assert Counter((done.stdout + done.stderr).splitlines()) == chatter(int(layout[-1][2:]))


@pytest.mark.parametrize(("how", "writers"), [("-n3", 3), ("-n9", 9), ("--cc=1-3", 3)])
def test_they_stay_whole_in_a_shared_file(daemon, tmp_path, how, writers):
    daemon.cli("run", how, "--output", "log", *PYTHON, CHATTER, cwd=tmp_path)

    assert Counter((tmp_path / "log").read_text().splitlines()) == chatter(writers)


@pytest.mark.parametrize(("tasks", "line"), [(30, "[1]"), (31, "[]")])
def test_tasks_share_a_pipe_where_the_hard_limit_on_files_is_too_low(serve, tasks, line):
    daemon = serve("--topology", GPU_NODE, prefix=["prlimit", "--nofile=256"])

    output = daemon.run({"command": ["sh", "-c", 'echo "[$PYTHONUNBUFFERED]"'], "tasks": tasks})

    assert output.splitlines() == [line] * tasks


def test_a_flood_is_handed_to_a_helper_with_its_unfinished_lines(daemon):
    program = "for _ in range(15000): print('x' * 49, 'y' * 49)"

    lines = daemon.run({"command": [*PYTHON, program], "tasks": 2}).splitlines()

    assert Counter(lines) == {f"{'x' * 49} {'y' * 49}": 30000}


@pytest.mark.parametrize("options", [[], ["-o", "torch"]])
def test_it_is_a_default_that_no_other_job_inherits(daemon, options):
    inner = f"{shlex.join(SKERRY)} submit --dry-run true | grep -c PYTHONUNBUFFERED"
    line = f'echo "[$PYTHONUNBUFFERED]"; {inner}'

    assert daemon.cli("run", *options, "sh", "-c", line).stdout == "[1]\n0\n"
    overridden = daemon.cli("run", *options, "--env", "PYTHONUNBUFFERED=", "sh", "-c", line)
    assert overridden.stdout == "[]\n1\n"
