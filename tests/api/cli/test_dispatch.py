import argparse
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from skerry.api.cli import COMMANDS, build_parser, serve_options
from skerry.api.client.address import default_socket
from skerry.api.server.settings import Settings
from skerry.api.text.arguments import all_actions
from tests.daemon import GPU_NODE, SKERRY

HEAVY = {"fastapi", "starlette", "uvicorn", "networkx", "rich", "jsonschema", "jsonschema_rs"}
HEAVY |= {"yaml", "httpx", "pydantic", "asyncio", "sqlite3"}


@pytest.mark.parametrize("rest", [[], ["show"]])
def test_the_version_is_the_distributions(skerry, rest):
    assert skerry("--version", *rest) == (0, f"skerry {version('skerry')}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_ends_with_an_example_that_parses(skerry, command):
    outcome = skerry(command, "--help")
    program, *example = shlex.split(outcome.stdout.splitlines()[-1])

    assert (outcome.returncode, program) == (0, "skerry")
    assert build_parser([command]).parse_args(example).subcommand == command


def test_each_option_with_a_value_gives_its_default_unless_it_only_filters():
    for action in all_actions(build_parser(COMMANDS)):
        takes_value = action.option_strings and action.nargs != 0 and not action.required
        if takes_value and action.help != argparse.SUPPRESS:
            assert re.search("^only |default", action.help), action.option_strings


@pytest.mark.parametrize("name", serve_options.OPTIONS)
def test_the_default_in_the_help_of_serve_is_the_daemons(name):
    option, default = serve_options.OPTIONS[name], getattr(Settings(), name.replace("-", "_"))
    stated = re.search(r"\(default: (.*)\)$", option.help)[1]
    if default is False:
        assert stated == "off"
    elif default and name != "state":
        assert option.parse(stated) == default


def test_the_options_of_a_token_may_be_abbreviated():
    args = build_parser(["token"]).parse_args(["token", "create", "ada", "--life", "90d"])
    assert args.lifetime == "90d"


def test_no_command_lists_the_commands(skerry):
    outcome = skerry()
    assert outcome.returncode == 2
    assert all(command in outcome.stderr for command in COMMANDS)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["jobs", "--colour"], "unrecognized arguments: --colour; see `skerry jobs --help`"),
        (["run", "--gpus", "1", "true"], "--gpus (did you mean --gpus-per-task?)"),
        (["jobs", "--stat=run"], "did you mean --state?"),
        (["sumbit"], "did you mean 'submit'?"),
        (["show", "../healthz"], "'../healthz' is not a job id"),
        (["jobs", "--limit", "-1"], "expected a whole number"),
        (["wait"], "give either job ids or --all"),
        (["cancel", "f2", "--all"], "give either job ids or --all"),
        (["cancel", "f2", "--tag", "x"], "go with --all"),
        (["drain", "node[3-"], "hostlist"),
    ],
)
def test_a_misused_command_says_so_in_one_line(skerry, args, message):
    outcome = skerry(*args)
    assert (outcome.returncode, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert outcome.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "command", ["jobs", "show f2", "logs -f f2", "wait --all", "submit true", "undrain node0"]
)
def test_without_a_daemon_it_says_how_to_start_one(skerry, command):
    outcome = skerry(*command.split())
    assert outcome.returncode == 1
    assert outcome.stderr.startswith(
        f"skerry: no daemon at unix:{default_socket()}; start one with `skerry serve`"
    )


def test_the_url_may_stand_before_or_after_the_command(skerry, monkeypatch, tmp_path):
    monkeypatch.setenv("SKERRY_URL", f"unix:{tmp_path}/variable")
    assert f"{tmp_path}/variable;" in skerry("jobs").stderr
    assert f"{tmp_path}/before;" in skerry("--url", f"unix:{tmp_path}/before", "jobs").stderr
    assert f"{tmp_path}/after;" in skerry("jobs", "--url", f"unix:{tmp_path}/after").stderr


@pytest.mark.parametrize("args", [["--help"], ["submit", "--dry-run", "--cc=1-200", "true"]])
def test_a_closed_pipe_ends_it_quietly(args):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        done = subprocess.run([*SKERRY, *args], stdout=closed, stderr=subprocess.PIPE, check=False)
    assert done.stderr == b""
    assert done.returncode in (0, 141)


def test_a_full_disk_is_one_line():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        command = [*SKERRY, "submit", "--dry-run", "true"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (1, b"skerry: No space left on device\n")


def test_asking_a_daemon_loads_neither_the_server_nor_the_validators(serve):
    daemon = serve("--exec", "none")
    job = daemon.submit({"command": ["true"]})["id"]
    commands = ["jobs", "resources", "submit true", "run true"]
    commands += [f"{command} {job}" for command in ("show", "why", "logs", "wait", "cancel")]
    commands += ["batch --wrap true", "instance", "jobs --tree", "queues", "usage", f"events {job}"]
    script = (
        "import sys; from skerry.api.cli import main\n"
        "assert not any(main(command.split()) for command in sys.argv[1:])\n"
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *commands], env=daemon.env)
    loaded = set(output.decode().splitlines()[-1].split())

    assert "skerry.api.client.rest" in loaded
    assert not loaded & {*HEAVY, "skerry.scheduler", "skerry.api.server"}


def test_cpus_may_be_reserved_in_any_order(skerry, tmp_path):
    (tmp_path / "skerry.toml").write_text("reserve-cpus = [5, 2, 3]")

    def listing(*options):
        return skerry("discover", "--topology", GPU_NODE, *options).stdout

    assert "reserved by --reserve-cpus" in listing("--reserve-cpus=2-3,5")
    assert listing("--reserve-cpus=5, 2-3,2") == listing("--reserve-cpus=2-3,5")
    assert listing("--config=skerry.toml") == listing("--reserve-cpus=2-3,5")
