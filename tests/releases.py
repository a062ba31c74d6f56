"""Earlier commits of Skerry, from git."""

import subprocess

import pytest

from tests import needs


def released(commit, directory):
    """Return what to put before the command line of `skerry`, to run that commit's."""
    archive = [needs.program("git"), "-C", needs.ROOT, "archive", "--prefix=skerry/", commit]
    done = subprocess.run([*archive, "api", "scheduler", "jobspec"], capture_output=True)
    if done.returncode:
        pytest.skip(f"needs commit {commit} in git")
    (source := directory / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=done.stdout, check=True)
    (source / "skerry" / "__init__.py").touch()
    return ["env", f"PYTHONPATH={source}"]
