"""Skerry as a user gets it: installed from the wheel that pip builds from a git URL."""

import json
import os
import shutil
import subprocess

import pytest

from tests.daemon import EXAMPLES, GPU_NODE
from tests.installs import SOURCES, Installs, new_environment, site_packages
from tests.shapes import PRINT_GPUS

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def installs(tmp_path_factory):
    return Installs(tmp_path_factory)


def files_in(root):
    found = (path for folder in SOURCES for path in (root / folder).rglob("*"))
    files = (path.relative_to(root) for path in found if path.is_file())
    # The adapters' hooks are installed in other tools' places.
    return {p for p in files if p.suffix not in (".pyc", ".toml") and "hooks" not in p.parts}


def test_the_wheel_is_whole_and_runs_the_main_job(serve, installs):
    home = installs.alone()
    assert files_in(site_packages(home) / "skerry") == files_in(installs.source())

    clean = {"PYTHONPATH": "", "PATH": os.defpath}
    daemon = serve("--topology", GPU_NODE, command=[str(home / "bin/skerry")], env=clean)

    assert daemon.cli("run", "-c20", "-g4", "sh", "-c", PRINT_GPUS).stdout == "0,1,2,3\n"
    assert daemon.cli("validate", EXAMPLES / "jobspecs/ddcmd.yaml").returncode == 0


def test_pythons_settings_reach_the_job_and_break_none_of_skerrys_programs(installs, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    for module in "enum", "json", "orjson", "pynvml", "sitecustomize":
        (site / f"{module}.py").write_text("raise SystemExit('built for another Python')")
    given = {"PYTHONPATH": str(site), "PYTHONHOME": "/no/such/python", "PYTHONINSPECT": "1"}
    given["BASH_FUNC_module%%"] = "() { echo 'two\nlines'; }"
    script = tmp_path / "script"
    script.write_text("#!/bin/bash\nskerry run env -0")
    skerry = installs.alone() / "bin/skerry"
    (tmp_path / "link").symlink_to(skerry)
    both = f"{skerry} discover >&2 && {skerry} logs -f $({skerry} batch script)"

    done = subprocess.run(
        [tmp_path / "link", "start", "--", "bash", "-c", both],
        env=given | {"PATH": os.defpath},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert (done.returncode, "another Python" in done.stderr) == (0, False), done.stderr
    seen = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
    assert "echo 'two\nlines'" in seen["BASH_FUNC_module%%"]  # bash lays it out anew
    assert all(seen[name] == given[name] for name in given if name.startswith("PYTHON"))
    assert not seen.keys() & {"LC_CTYPE", "SKERRY_SAVED_1"}


@pytest.mark.parametrize("shell", [["sh"], ["bash", "--posix"]])
def test_whichever_shell_reads_the_launcher_the_environment_stays_as_it_was(installs, shell):
    given = {f"BASH_FUNC_f{n}%%": f"() {{ : {'x' * 5000}; }}" for n in range(30)}
    given |= {"SHELLOPTS": "errexit:nounset:pipefail", "IFS": ":", "PATH": os.defpath}
    command = [*shell, installs.alone() / "bin/skerry", "submit", "--dry-run", "true"]

    jobspec = json.loads(subprocess.check_output(command, env=given))

    copied = jobspec["attributes"]["system"]["environment"]
    assert {name: copied[name] for name in copied.keys() - {"PWD", "SHLVL", "_"}} == given


def test_the_command_starts_from_a_directory_that_no_first_line_could_name(installs, tmp_path):
    home = new_environment(tmp_path / "a b's", "--no-deps", installs.wheel())
    shown = subprocess.check_output([home / "bin/skerry", "--version"], env={"PYTHONHOME": "/no"})
    assert shown.startswith(b"skerry ")


def test_the_command_starts_where_a_packager_has_wrapped_the_entry_point(installs, tmp_path):
    installed = installs.alone() / "bin"
    shutil.copy(installed / "skerry", tmp_path)
    (tmp_path / "skerry-python").write_text(f'#! /bin/sh -e\nexec {installed}/skerry-python "$@"\n')
    (tmp_path / "skerry-python").chmod(0o755)
    assert subprocess.check_output([tmp_path / "skerry", "--version"]).startswith(b"skerry ")
