"""A time limit runs from a job's real start."""

import os
import signal
import time

from tests.daemon import GPU_NODE


def test_a_launch_that_takes_longer_than_the_time_limit_times_no_job_out(serve):
    daemon = serve("--topology", GPU_NODE)
    daemon.run({"command": ["true"]})
    shepherd = daemon.shepherd()
    os.kill(shepherd, signal.SIGSTOP)
    try:
        brief = {"command": ["sleep", "1"], "duration": 3, "gpus": 1}
        submitted = [daemon.submit(brief) for _ in range(4)]
        time.sleep(5)
    finally:
        os.kill(shepherd, signal.SIGCONT)

    jobs = [daemon.wait(job) for job in submitted]

    assert [job["result"] for job in jobs] == ["COMPLETED"] * 4
    assert jobs[0]["t_run"] - jobs[0]["t_submit"] >= 5
    assert jobs[0]["expiration"] == jobs[0]["t_run"] + 3
