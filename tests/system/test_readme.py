"""The README's commands, run as they stand, and the manual's links."""

import os
import re
import socket
import subprocess
import tempfile

import pytest

from tests import needs
from tests.daemon import eventually
from tests.needs import ROOT

README = (ROOT / "README.md").read_text("utf-8")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


def blocks(kind):
    return re.findall(rf"^```{kind}\n(.*?)^```$", README, re.MULTILINE | re.DOTALL)


def run_session(session, **here):
    lines = session.splitlines(keepends=True)
    script = "".join(line[2:] for line in lines if line.startswith("$ "))
    shown = "".join(line for line in lines if not line.startswith("$ "))
    printed = subprocess.check_output(["sh", "-c", script], text=True, **here)
    pattern = ".*".join(map(re.escape, shown.split("…\n")))
    assert re.fullmatch(pattern, printed, re.DOTALL), printed


@pytest.fixture
def new_user():
    needs.program("curl")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", 8750))
        except OSError:
            pytest.skip("needs the default port, 8750, to be free")
    with tempfile.TemporaryDirectory(prefix="skerry-") as home:
        own = {"HOME": home, "XDG_RUNTIME_DIR": home, "SKERRY_SHARED_DIR": f"{home}/shared"}
        yield {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", **own}


def test_the_readmes_sessions_print_what_it_shows(new_user, tmp_path):
    serve, test = (line.partition("#")[0].strip() for line in blocks("sh")[0].splitlines())
    assert test in (ROOT / ".ci/run").read_text().splitlines()
    if not (ROOT / ".venv/installed").exists():
        pytest.skip("needs the environment that scripts/test makes")
    log, here = tmp_path / "log", {"cwd": ROOT, "env": new_user, "stderr": subprocess.STDOUT}

    with log.open("w") as output, subprocess.Popen([serve], stdout=output, **here) as daemon:
        try:
            eventually(lambda: "Listening on" in log.read_text() or daemon.poll() is not None, 60)
            assert daemon.poll() is None, log.read_text()
            for session in blocks("console"):
                run_session(session, **here)
        finally:
            daemon.terminate()


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")

    assert not broken


def test_the_readme_lists_every_page_of_the_manual():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in README] == []
