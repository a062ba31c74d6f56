"""A daemon and an agent of the release, from git, are replaced under a running job."""

from contextlib import closing

import pytest

from tests.daemon import Daemon
from tests.releases import released
from tests.scheduler.fleet.rig import (
    REHEARSE,
    SECRET,
    Fleet,
    free_port,
    is_alive,
    script,
    start_sleepers,
    waiting_for,
)

pytestmark = pytest.mark.slow

RELEASE = "871f299"


def test_a_job_on_a_released_agent_outlives_the_upgrade_of_both_sides(tmp_path):
    release = released(RELEASE, tmp_path)
    options = "--head", "--agents", f"127.0.0.1:{free_port()}", "--node-grace", "10m"
    daemon = Daemon(tmp_path, options, {"SKERRY_JOIN_TOKEN": SECRET}, prefix=release)
    with closing(Fleet(daemon.start())) as fleet:
        (agent,) = fleet.join(["n1"], *REHEARSE, prefix=release)
        then = f"{waiting_for(tmp_path / 'go')}; echo after; exit 5"
        job, pids = start_sleepers(daemon, ["n1"], then)

        daemon.prefix = []
        daemon.restart()
        assert agent.process.wait(60) != 0
        assert "speaks protocol 2 and this agent 1; install the same Skerry on both" in agent.log
        agent.prefix = []
        agent.start().until("up")
        assert is_alive(pids["n1"])

        assert daemon.run(script(["n1"], "echo new")) == "new\n"
        (tmp_path / "go").touch()
        assert daemon.wait(job)["exit_code"] == 5
        assert daemon.stdout(job) == f"n1 {pids['n1']}\nafter\n"
