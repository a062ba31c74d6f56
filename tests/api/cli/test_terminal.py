"""Completion in real shells, the examples in --help, and what only a terminal shows."""

import argparse
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from skerry.api.cli import COMMANDS, build_parser
from tests import needs
from tests.api.rig import MIG_CLUSTER, hold, terminal
from tests.daemon import SKERRY

SERVE_OPTIONS = [MIG_CLUSTER]

SHELLS = {
    "bash": (["bash", "--norc", "--noprofile"], 'eval "$(skerry completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload compinit; compinit -uD; eval "$(skerry completion zsh)"'),
}


@pytest.fixture
def env(daemon, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return daemon.env | {"PATH": path, "HOME": str(tmp_path)}


def offered(line, env, tmp_path):
    """As bash asks."""
    answer = tmp_path / "answer"
    asking = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    asking["_ARGCOMPLETE_STDOUT_FILENAME"] = str(answer)
    subprocess.run(SKERRY, env=env | asking, cwd=tmp_path, check=True, timeout=50)
    return answer.read_text().split()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_a_command_an_option_and_a_job(daemon, env, tmp_path, shell):
    needs.program(shell)
    job = hold(daemon, "$(touch run) `touch run`: x")
    command, setup = SHELLS[shell]
    with terminal(command, env, columns=200, cwd=tmp_path) as screen:
        screen.type(f"{setup}; echo re$((1))dy\n")
        screen.until("re1dy")
        steps = ("skerry jobs --js\t", "on"), ("\x15skerry canc\t", "el"), ("\t", job)
        for keys, rest in steps:
            screen.type(keys)
            screen.until(rest)
        screen.type("\n")
        assert daemon.wait(job)["result"] == "CANCELED"
    assert not (tmp_path / "run").exists()


def test_fish_shows_what_each_job_is(daemon, env):
    needs.program("fish")
    job = hold(daemon, "train")
    script = "skerry completion fish | source; complete -C 'skerry cancel '"
    assert subprocess.check_output(["fish", "-Nc", script], env=env, text=True) == (
        f"{job}\tRUN train\n"
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("skerry drain ", ["node0", "node1"]),
        ("skerry submit -q ", ["batch", "debug"]),
        ("skerry submit --job-n", ["--job-name"]),
        ("skerry submit -f job", ["job.yaml"]),
        ("skerry run -n 2 cat job", ["job.yaml"]),
        ("skerry serve --log-format ", ["text", "json"]),
        ("skerry token create ada --role r", ["read-only"]),
    ],
)
def test_values_come_from_the_parser_the_daemon_or_the_disk(env, tmp_path, line, words):
    (tmp_path / "job.yaml").touch()
    assert offered(line, env, tmp_path) == words


def test_a_daemon_that_hangs_does_not_hang_the_shell(env, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert offered("skerry show ", env | {"SKERRY_URL": url}, tmp_path) == []


def test_every_subcommands_help_ends_with_an_example_of_it_that_parses():
    def below(parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for each in action.choices.values():
                    yield from (each, *below(each))

    whole = build_parser(COMMANDS)
    parsers = list(below(whole))

    assert len(parsers) > len(COMMANDS)
    for parser in parsers:
        example = parser.format_help().splitlines()[-1].strip()
        assert example.startswith(f"{parser.prog} ")
        assert whole.parse_args(shlex.split(example)[1:]).run


def test_watch_and_wait_keep_a_terminal_up_to_date(daemon):
    first, second = hold(daemon, "first"), hold(daemon, "second")
    with (
        terminal([*SKERRY, "jobs", "--watch", first], daemon.env) as watch,
        terminal([*SKERRY, "wait", first, second], daemon.env) as wait,
    ):
        watch.until("RUN")
        wait.until("0 of 2")
        daemon.cancel(first)
        watch.until("CANCELED")
        wait.until("1 of 2")
