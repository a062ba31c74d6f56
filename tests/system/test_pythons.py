"""A fresh install at each end of what Skerry allows, both under Pythons from conda-forge.

Those are built for an old C library, and so lack much that a distribution's Python has.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import closing

import pytest

from skerry.scheduler.store.database import OLDEST_SQLITE
from tests import needs
from tests.daemon import Daemon
from tests.installs import LOCK, SOURCES, Installs, from_conda_forge, new_environment
from tests.needs import ROOT
from tests.scheduler.fleet.rig import REHEARSE, SECRET, Fleet, free_port, script
from tests.system.manual import README, run_session

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Install:
    def __init__(self, directory, wheel, python, *requirements):
        base = from_conda_forge(directory / "conda", python)
        home = new_environment(directory / "venv", wheel, *requirements, python=base / "bin/python")
        self.python, self.skerry = home / "bin/python", [str(home / "bin/skerry")]
        self.env = {"PYTHONPATH": "", "PATH": os.defpath}

    def evaluate(self, program, *arguments):
        command = [self.python, "-Ic", program, *arguments]
        return subprocess.check_output(command, env=self.env, text=True).split()


@pytest.fixture(scope="module", params=["newest", "lowest"])
def install(request, tmp_path_factory):
    needs.program("micromamba")
    directory, wheel = tmp_path_factory.mktemp("install"), Installs(tmp_path_factory).wheel()
    if request.param == "newest":
        made = Install(directory, wheel, "python", "-c", LOCK)
        made.env["PYTHONWARNINGS"] = "error::DeprecationWarning"
        return made
    python = PROJECT["requires-python"].replace(">=", "python=")
    made = Install(directory, wheel, python, "--resolution=lowest-direct", *PROJECT["dependencies"])
    version = ".".join(map(str, OLDEST_SQLITE))
    sqlite = from_conda_forge(directory / "sqlite", "--no-deps", f"sqlite={version}")
    # Python's own comes second, for the newer functions that it links to and Skerry never calls.
    libraries = (home / "lib/libsqlite3.so.0" for home in (sqlite, directory / "conda"))
    made.env["LD_PRELOAD"] = ":".join(map(str, libraries))
    assert made.evaluate("import sqlite3; print(sqlite3.sqlite_version)") == [version]
    return made


def names_from_the_standard_library():
    """Each `module.name` in the source."""
    for file in (file for folder in SOURCES for file in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        imports = (node for node in nodes if isinstance(node, ast.Import))
        modules = {each.name for node in imports for each in node.names} & sys.stdlib_module_names
        for node in nodes:
            match node:
                case ast.Attribute(value=ast.Name(id=module), attr=name) if module in modules:
                    yield f"{module}.{name}"
                case ast.ImportFrom(module=module, level=0) if module in sys.stdlib_module_names:
                    yield from (f"{module}.{each.name}" for each in node.names)


def test_it_has_every_name_that_the_source_uses(install):
    """Also those in code that only a GPU or a rare fault would reach."""
    names = set(names_from_the_standard_library())
    program = """if True:
        import sys
        for module, name in (word.split(".") for word in sys.argv[1:]):
            if not hasattr(__import__(module, fromlist=[name]), name):
                print(f"{module}.{name}")
    """
    assert "os.sched_setaffinity" in names
    assert install.evaluate(program, *names) == []


@pytest.mark.parametrize("containment", ["off", "auto"])
def test_a_job_starts_in_each_way(install, tmp_path, containment):
    command = [*install.skerry, "doctor", "--json", "--containment", containment]
    env = install.env | dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "SKERRY_SHARED_DIR"), tmp_path)

    report = json.loads(subprocess.run(command, env=env, capture_output=True, check=False).stdout)

    trials = {f["message"]: f["status"] for f in report["findings"] if f["check"] == "trial"}
    assert set(trials.values()) == {"ok"}, trials
    ways = ["plain", "fork", "rlimit"] + ["another user"] * (not os.geteuid())
    ways += ["contained"] * (containment == "auto" and bool(os.environ.get("CI")))
    assert [way for way in ways if way not in "".join(trials)] == []


def test_the_readmes_job_an_agent_and_every_query_work(install, tmp_path):
    needs.program("curl")
    env = install.env | {"SKERRY_JOIN_TOKEN": SECRET}
    daemon = Daemon(tmp_path, ["--agents", f"127.0.0.1:{free_port()}"], env, install.skerry)
    with closing(Fleet(daemon.start())) as fleet:
        opening = README.partition("\n## ")[0].replace("8750", str(daemon.port))
        run_session(opening.replace("~/.local/state/skerry", str(daemon.state)), ROOT, daemon.env)

        instead = ["sh", "-c", f'shift 3; exec {install.skerry[0]} "$@"', "-"]
        fleet.join(["other"], *REHEARSE, prefix=instead)
        job = daemon.submit(script(["other"], f"{install.skerry[0]} run -N1 echo relayed"))
        assert (daemon.wait(job)["result"], daemon.stdout(job)) == ("COMPLETED", "relayed\n")

        paths = daemon.get("/openapi.json").json()["paths"]
        readable = [path for path in paths if "get" in paths[path] and path != "/v1/events"]
        for path in *readable, "/ui/timeline":
            path = re.sub("{.*}", "other" if "/nodes/" in path else job["id"], path)
            assert daemon.http.get(path).status_code < 500, path
