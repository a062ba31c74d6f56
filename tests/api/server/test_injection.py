"""Users' text stays text: in a terminal, in the daemon's log, and in a reply's headers."""

import logging
import os
import pty
import subprocess
from contextlib import suppress
from urllib.parse import quote

import pytest

from skerry.api.cli.daemon_log import EscapingFormatter
from tests.callers import ADA, bearer
from tests.daemon import GPU_NODE, Daemon
from tests.shapes import shell

HOSTILE = "a\x1b]0;title\x07\x9b2J\u202e\x08\r\nForged: line"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(
        tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE, "--nodes", 2]
    ) as daemon:
        yield daemon


def on_a_terminal(daemon, *args):
    ours, theirs = pty.openpty()
    shown = b""
    env = daemon.env | {"NO_COLOR": "1"}  # Any escape sequence is then a user's.
    with subprocess.Popen([*daemon.command, *args], env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that the other side is gone
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def test_names_tags_commands_labels_and_reasons_are_shown_escaped(daemon):
    job = daemon.wait(daemon.submit({"command": [HOSTILE], "name": HOSTILE}, tag=HOSTILE))["id"]
    daemon.http.post("/v1/nodes/node1/drain", json={"reason": HOSTILE})
    waiting = daemon.submit({"command": ["true"], "nodes": 2})["id"]
    bearer(daemon, ADA, label=HOSTILE)

    for command in (
        *("jobs", "jobs --json", "resources", "token list", f"why {waiting}", f"wait {job}"),
        *(f"show {job} {form}" for form in ("", "--eventlog", "--jobspec")),
    ):
        shown = on_a_terminal(daemon, *command.split())
        assert "Forged" in shown, command
        assert all(line.isprintable() for line in shown.split("\n")), command
        assert "\nForged" not in shown, command
    assert "\x1b" not in daemon.get("/v1/resources", format="text").text + daemon.log


def test_output_is_escaped_on_a_terminal_and_exact_in_a_pipe(daemon):
    script = r"printf 'é\t1%%\r2%%\033[2J\302\233\233\n'; printf '\033]52;c;x\007' >&2"
    job = daemon.wait(daemon.submit(shell(script)))["id"]

    assert on_a_terminal(daemon, "logs", job) == "é\t1%\r2%\\x1b[2J\\x9b\\x9b\n\\x1b]52;c;x\\x07"
    piped = daemon.cli("logs", job, text=False).stdout
    assert piped == b"\xc3\xa9\t1%\r2%\x1b[2J\xc2\x9b\x9b\n"


def test_nothing_of_a_request_or_a_job_reaches_a_header(daemon):
    body = shell("echo '<script>Forged</script>'", name=HOSTILE)
    submitted = daemon.http.post("/v1/jobs", json=body, params={"tag": HOSTILE})
    output = daemon.get(f"/v1/jobs/{daemon.wait(submitted.json())['id']}/stdout")
    escaped = quote(HOSTILE, safe="")
    refused = [daemon.http.get(path) for path in (f"/{escaped}", f"/v1/jobs/{escaped}/")]

    for response in submitted, output, *refused:
        assert "forged" not in str(response.headers).lower()
    assert all(response.json()["detail"].isprintable() for response in refused)
    assert output.headers["content-type"] == "application/octet-stream"
    assert output.headers["x-content-type-options"] == "nosniff"


def test_a_log_message_is_one_line_and_a_traceback_cannot_start_one():
    error = ValueError(HOSTILE)
    record = logging.makeLogRecord({"msg": HOSTILE, "exc_info": (ValueError, error, None)})

    first, *rest = EscapingFormatter().format(record).split("\n")

    assert first.endswith(r"\r\nForged: line")
    assert all(line.isprintable() and line.startswith("  ") for line in rest)
