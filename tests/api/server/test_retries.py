"""A retry's pause and its memory of nodes, through a real daemon."""

from skerry.jobspec.builder import build
from tests.daemon import Daemon, eventually

CLUSTER = '[[node]]\nhosts = "n[0-1]"\ncores = 1\n'
FAILS_ON_N0 = ["sh", "-c", '[ "$SKERRY_NODE" != n0 ]']


def test_a_pause_and_the_node_to_avoid_outlast_a_restart(tmp_path):
    (tmp_path / "cluster.toml").write_text(CLUSTER)
    with Daemon(tmp_path, ["--config", tmp_path / "cluster.toml"]) as daemon:
        for delay in "8d", "inf":
            too_long = {"command": ["false"], "retries": 1, "retry_delay": delay}
            (fault,) = daemon.http.post("/v1/jobs", json=too_long).json()["errors"]
            assert fault["pointer"] == "/retry_delay"
        slow = daemon.submit({"command": ["false"], "retries": 1, "retry_delay": "1h"})
        until = eventually(lambda: (daemon.job(slow)["reason"] or {}).get("until"))
        job = daemon.submit({"command": FAILS_ON_N0, "retries": 1, "retry_delay": 2})
        eventually(lambda: (daemon.job(job)["reason"] or {}).get("until"))

        daemon.restart(kill=True)

        (failed,) = daemon.get(f"/v1/jobs/{slow['id']}/attempts").json()["attempts"]
        assert daemon.job(slow)["reason"]["until"] == until == failed["t_end"] + 3600
        ended = daemon.wait(job)
        assert (ended["result"], ended["placement"][0]["node"]) == ("COMPLETED", "n1")


def test_the_first_attempt_to_start_empties_the_output_file_and_later_ones_append(serve, tmp_path):
    daemon, output, stdin = serve(), tmp_path / "output", tmp_path / "stdin"
    options = {"output": {"stdout": {"type": "file", "path": str(output)}}}
    options["input"] = {"stdin": {"type": "file", "path": str(stdin)}}
    script = "echo ran; [ -e once ] || { touch once; false; }"
    retry = {"retries": 20, "retry_delay": 0.05, "cwd": str(tmp_path)}
    job = daemon.submit(build(["sh", "-c", script], shell_options=options, **retry))
    eventually(lambda: daemon.job(job)["attempt"] > 1)  # It cannot start without its input.
    output.write_text("stale\n")
    stdin.touch()

    daemon.wait(job)

    assert output.read_text() == "ran\nran\n"
