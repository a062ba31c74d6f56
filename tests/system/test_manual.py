"""The commands of the README and the walk-throughs, run as they stand, and the manual's links."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import needs
from tests.api.start.slurm import Slurm
from tests.daemon import eventually
from tests.needs import ROOT
from tests.netns import Network
from tests.system.manual import README, blocks, run_session, save_files

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
WALKTHROUGHS = (ROOT / "docs/walkthroughs.md").read_text("utf-8").split("\n## ")[1:]


@contextmanager
def serving(command, directory, env):
    log = Path(env["HOME"], "log")
    here = {"cwd": directory, "env": env, "stderr": subprocess.STDOUT}
    with (
        log.open("w") as output,
        subprocess.Popen(command.split(), stdout=output, **here) as daemon,
    ):
        try:
            eventually(lambda: "Listening on" in log.read_text() or daemon.poll() is not None, 60)
            assert daemon.poll() is None, log.read_text()
            yield
        finally:
            daemon.terminate()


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
        yield {"PATH": PATH, "LANG": "C.UTF-8", **own}


def test_the_readmes_sessions_print_what_it_shows(new_user):
    serve, test = (line.partition("#")[0].strip() for line in blocks(README, "sh")[0].splitlines())
    assert test in (ROOT / ".ci/run").read_text().splitlines()
    if not (ROOT / ".venv/installed").exists():
        pytest.skip("needs the environment that scripts/test makes")
    not_activated = new_user | {"PATH": os.environ["PATH"]}

    with serving(serve, ROOT, not_activated):
        run_session(README, ROOT, not_activated)


@pytest.mark.parametrize("text", WALKTHROUGHS[:2], ids=["curl", "shared GPUs"])
def test_a_walkthrough_with_a_daemon_prints_what_it_shows(text, new_user, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_files(text, tmp_path)

    with serving(blocks(text, "sh")[0], tmp_path, new_user):
        run_session(text, tmp_path, new_user)


def test_the_walkthrough_in_a_slurm_allocation_prints_what_it_shows(tmp_path, tmp_path_factory):
    save_files(WALKTHROUGHS[2], tmp_path)
    with Network() as network:
        login, *nodes = (network.host(name) for name in ("login", "n1", "n2"))
        slurm = Slurm(network, tmp_path_factory.mktemp("slurm"), login, nodes)

        run_session(WALKTHROUGHS[2], tmp_path, {"PATH": PATH, "HOME": str(tmp_path)}, slurm.prefix)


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
