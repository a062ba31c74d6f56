"""Runs the commands that the manual shows."""

import re
import subprocess

from tests.needs import ROOT

README = (ROOT / "README.md").read_text("utf-8")


def blocks(text, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def save_files(text, directory):
    """Saves each block that names its file in a comment."""
    for block in blocks(text, "(?:sh|toml)"):
        if named := re.search(r"^# (\w+\.\w+)$", block, re.MULTILINE):
            (directory / named[1]).write_text(block)


def run_session(text, directory, env, prefix=()):
    """Runs the text's commands in one shell, and compares what they print."""
    lines = "".join(blocks(text, "console")).splitlines(keepends=True)
    script = "".join(line[2:] for line in lines if line.startswith("$ "))
    shown = "".join(line for line in lines if not line.startswith("$ "))
    printed = subprocess.check_output(
        [*prefix, "sh", "-c", script], text=True, cwd=directory, env=env, stderr=subprocess.STDOUT
    )
    pattern = ".*".join(map(re.escape, re.split(r"^…\n|…", shown, flags=re.MULTILINE)))
    assert re.fullmatch(pattern, printed, re.DOTALL), printed
