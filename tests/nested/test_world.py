"""What a job takes from its submitter, and what it is told of its own place."""

import shlex

import pytest

from tests.daemon import SKERRY

RUN = f"{shlex.join(SKERRY)} run"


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
