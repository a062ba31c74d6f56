"""What a job takes from its submitter, and what it is told of its own place."""

import grp
import os
import shlex
import subprocess
import sys

import pytest

from tests import needs
from tests.daemon import SKERRY

pytestmark = pytest.mark.slow

COMMAND = shlex.join(SKERRY)
RUN = f"{COMMAND} run"
SET = "umask 027; ulimit -Sn 77 -Ss 4096 -Sc 3 -St 9000 -Sf 99999 -Sv 9000000 -Sd 8000000 -Sl 32"
SHOW = "umask; for limit in n s c t f v d l; do ulimit -S$limit; done"
SHOWN = ["0027", "77", "4096", "3", "9000", "99999", "9000000", "8000000", "32"]


@pytest.fixture
def bash(daemon, tmp_path):
    """Runs a script beside `show`, which prints its umask and limits."""
    (tmp_path / "show").write_text(f"#!/bin/bash\n{SHOW}")
    (tmp_path / "show").chmod(0o755)

    def output(script, **options):
        options |= {"env": daemon.env, "cwd": tmp_path, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", script], **options)
        assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
        return done.stdout.split()

    return output


@pytest.fixture
def run(daemon):
    def output(*arguments, env=None, **options):
        own = {name: value for name, value in daemon.env.items() if "THREADS" not in name}
        done = daemon.cli("run", *arguments, env=own | (env or {}), **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return output


def test_tasks_that_share_a_node_are_told_their_threads_unless_the_user_has_said(run):
    show = ["sh", "-c", "echo ${OMP_NUM_THREADS-unset}/${GOMAXPROCS-unset}"]
    assert run("-n2", "-c3", *show) == ["3/3"] * 2
    assert run("-n2", "-c3", *show, env={"OMP_NUM_THREADS": "7"}) == ["7/3"] * 2
    assert run("-c3", *show) == ["unset/unset"]


def test_what_skerry_set_for_a_task_is_not_the_users_word_for_the_jobs_that_it_submits(run):
    show = "sh -c 'echo ${OMP_NUM_THREADS-unset}'"
    script = f"""
        [ $SKERRY_TASK_RANK = 0 ] || exit 0
        {RUN} -n2 -c5 {show}
        {RUN} {show}
        {RUN} -c5 --env OMP_NUM_THREADS=3 {show}
        OMP_NUM_THREADS=4 {RUN} -n2 {show}
    """
    seen = run("-n2", "-c3", "-o", "exit-timeout=none", "sh", "-c", script)
    assert seen == ["5", "5", "unset", "3", "4", "4"]


def test_the_umask_and_limits_reach_a_job_and_its_output_file(bash, tmp_path):
    (tmp_path / "job.json").write_text('{"command": ["./show"], "rlimit": {"nofile": 88}}')
    script = f"""
        {SET}; {RUN} --output out ./show; stat -c %a out; cat out
        {RUN} --cwd . -f job.json
        {RUN} --cwd . -f job.json --rlimit nofile=77
        {RUN} -o umask=2 --rlimit=nofile=99,-cpu ./show
    """
    assert bash(script) == [
        *["640", *SHOWN],
        *["0027", "88", *SHOWN[2:]],
        *["0027", "77", *SHOWN[2:]],
        *["0002", "99", "4096", "3", "unlimited", *SHOWN[5:]],
    ]


def test_a_script_has_its_submitters_and_passes_on_its_own(bash, tmp_path):
    (tmp_path / "job").write_text("#!/bin/bash\n./show; umask 7; ulimit -Sn 66; skerry run ./show")
    seen = bash(f"{SET}; {COMMAND} logs -f $({COMMAND} batch job)")
    assert seen == [*SHOWN, "0007", "66", *SHOWN[2:]]


def test_start_keeps_the_limit_that_it_raises_to_itself(bash):
    assert bash(f"ulimit -Sn 777; {COMMAND} start -- {RUN} sh -c 'ulimit -Sn'") == ["777"]


def test_the_python_client_and_the_adapters_carry_them_too(bash, tmp_path):
    (tmp_path / "submit.py").write_text("""if True:
        import os
        from skerry.api import Client, Executor, build
        from skerry.api.adapters.common import Scheduler
        client, here = Client(), os.getcwd()
        with Executor(client) as executor:
            jobs = [executor.submit(["./show"]).job]
        jobs += [client.submit({"command": ["./show"], "cwd": here})]
        jobs += [Scheduler(None, print).submit(build(["./show"], cwd=here)).id]
        jobs += client.submit_copies(build(["./show"], cwd=here, umask=0o77), 1)
        for job in jobs:
            print(client.logs(client.wait(job)).decode())
    """)
    assert bash(f"{SET}; {sys.executable} submit.py") == [*SHOWN * 3, "0077", *SHOWN[1:]]


def test_a_jobs_files_have_the_group_that_its_submitter_had_taken(bash):
    needs.root()
    group = next(one for one in grp.getgrall() if one.gr_gid != os.getegid())
    script = f"{RUN} --output out touch made; stat -c %G out made"
    assert bash(script, group=group.gr_gid) == [group.gr_name] * 2


def test_variables_about_the_submitters_place_are_made_true_or_left_out(daemon, run, tmp_path):
    (tmp_path / "a").mkdir()
    false = {"PWD": "/", "OLDPWD": "/", "_": "/bin/skerry", "XDG_RUNTIME_DIR": "/run/user/none"}
    false |= {"HOSTNAME": "laptop", "HOST": "laptop", "TMPDIR": str(tmp_path / "new")}
    false |= {"USER": "no-one", "LOGNAME": "no-one", "HOME": "/Users/no-one"}
    false |= {"SLURM_JOB_NODELIST": "a", "SLURM_PROCID": "3", "OMPI_COMM_WORLD_RANK": "3"}
    rules = [f"--env={name}={value}" for name, value in false.items()]

    printed = run("--env=-*", *rules, "--cwd", tmp_path / "a/../a", "env")

    seen = dict(word.split("=", 1) for word in printed)
    user, home = daemon.run({"command": ["printenv", "USER", "HOME"]}).split()
    assert {name: seen[name] for name in false if name in seen} == {
        "PWD": str(tmp_path / "a"),
        **dict.fromkeys(("HOSTNAME", "HOST"), seen["SKERRY_NODE"]),
        "TMPDIR": false["TMPDIR"],
        "USER": user,
        "LOGNAME": user,
        "HOME": home,
    }
    assert (tmp_path / "new").stat().st_mode == 0o40700


@pytest.mark.parametrize("place", ["no/such/directory", "skerry-job-of-another"])
def test_a_tmpdir_that_cannot_be_made_becomes_the_jobs_own(daemon, tmp_path, place):
    given = dict.fromkeys(("TMPDIR", "TMP"), str(tmp_path / place)) | {"HOST": "0.0.0.0"}
    command = ["printenv", "HOST", "SKERRY_JOB_TMPDIR", "TMPDIR", "TMP"]
    host, *directories = daemon.run({"command": command, "environment": given}).split()
    assert (host, len(set(directories)), list(tmp_path.iterdir())) == ("0.0.0.0", 1, [])


def test_a_job_from_a_torch_task_is_no_rank_of_that_job(run):
    script = f"echo $RANK; {RUN} sh -c 'echo ${{RANK-unset}} ${{MASTER_PORT-unset}}'"
    assert run("-o", "torch", "--env=RANK=9", "sh", "-c", script) == ["0", "unset", "unset"]


def test_the_short_forms_environment_is_laid_over_a_logins(daemon):
    def seen(**short):
        lines = daemon.run({"command": ["env"], **short}).splitlines()
        pairs = (line.split("=", 1) for line in lines)
        return {name: value for name, value in pairs if not name.startswith(("SKERRY", "FLUX"))}

    login = seen()
    del login["USER"]
    given = {"A": "1", "LANG": "C"}
    assert seen(environment=given | {"USER": None}) == login | given
    assert "HOME" in login
