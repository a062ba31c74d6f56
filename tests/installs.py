"""Skerry's wheel, and environments with it installed. Each is made once for a whole test run."""

import ast
import fcntl
import os
import shutil
import subprocess
import sys
from functools import cache

from tests.needs import ROOT, a_full_run, program

SOURCES = ["jobspec", "scheduler", "api"]
LOCK = ROOT / "requirements.lock"
TOOLS_LOCK = ROOT / "tests" / "api" / "adapters" / "tools.lock"

_PIP_SETTINGS = {
    "index-url": "UV_DEFAULT_INDEX",
    "cert": "SSL_CERT_FILE",
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
}


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def uv(*arguments):
    run(sys.executable, "-m", "uv", "--quiet", *arguments, env=_pips_index() | os.environ)


@cache
def _pips_index():
    """uv is many times quicker than pip, but does not read its settings."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = (line.partition(".")[2].partition("=") for line in reversed(listing.splitlines()))
    return {_PIP_SETTINGS[k]: ast.literal_eval(v) for k, _, v in settings if k in _PIP_SETTINGS}


def copy_source(copy):
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc", ".*"))
    shutil.copytree(
        ROOT / "src", copy / "src", symlinks=True, ignore=shutil.ignore_patterns("*-info")
    )
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, copy)
    return copy


def build_from_a_git_url(source):
    git = program("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@test"
    copy_source(source)
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "Copy")
    # Or pip would compile all of setuptools, which takes longer than the build.
    pip, hurry = (sys.executable, "-m", "pip"), os.environ | {"PIP_COMPILE": "0"}
    url = f"git+{source.as_uri()}"
    run(*pip, "wheel", "-q", "--no-deps", "--wheel-dir", source / "dist", url, env=hurry)


def from_conda_forge(home, *packages):
    only = "--override-channels", "--channel", "conda-forge"
    run(program("micromamba"), "create", "--quiet", "--yes", *only, "--prefix", home, *packages)
    return home


def new_environment(home, *requirements, python=sys.executable):
    uv("venv", "--python", python, home)
    uv("pip", "install", "--python", home, *requirements)
    return home


def site_packages(home):
    return next(home.glob("lib/python*/site-packages"))


class Installs:
    def __init__(self, tmp_path_factory):
        a_full_run()
        base = tmp_path_factory.getbasetemp()
        self._shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def source(self):
        """What the wheel was built from."""
        return self._once("source", build_from_a_git_url)

    def wheel(self):
        return next((self.source() / "dist").glob("*.whl"))

    def alone(self):
        """Skerry and what it depends on."""
        return self._once("alone", lambda home: new_environment(home, "-c", LOCK, self.wheel()))

    def with_tools(self):
        return self._once("with-tools", self._install_with_tools)

    def _install_with_tools(self, home):
        # Where both locks pin a package, the tools have the last word.
        theirs = {line.partition("==")[0] for line in TOOLS_LOCK.read_text().splitlines()}
        ours = [line for line in LOCK.read_text().splitlines() if line.split("==")[0] not in theirs]
        pins = home.with_suffix(".lock")
        pins.write_text("\n".join(ours))
        new_environment(home, "-c", pins, "-r", TOOLS_LOCK, self.wheel())
        # The tools start dozens of times, and would collect garbage all through their imports.
        (site_packages(home) / "hurry.pth").write_text("import gc; gc.set_threshold(100_000)\n")

    def _once(self, name, make):
        made, done = self._shared / name, self._shared / f"{name}.done"
        with (self._shared / f"{name}.turn").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(made, ignore_errors=True)
                make(made)
                done.touch()
        return made
