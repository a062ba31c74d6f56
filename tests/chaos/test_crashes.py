"""One crash at a time, with two jobs running and three waiting, and files that it damaged."""

import os
import signal
from contextlib import closing

import pytest

from skerry.scheduler.store.database import open_database
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.node.rig import is_alive
from tests.shapes import shell

pytestmark = pytest.mark.slow

DAMAGE = {
    "cut off": lambda data: data[:-9],
    "zero-filled": lambda data: data[:-9] + bytes(8192),
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def spoil(path, damage):
    path.write_bytes(damage(path.read_bytes()))


class Busy:
    """The waiting jobs each need all four GPUs, and write down who else is alive."""

    def __init__(self, daemon):
        self.daemon, here = daemon, {"cwd": str(daemon.directory)}
        script = "echo $$ $(env -i setsid sleep 600 >/dev/null & echo $!); "
        script += "until [ -e go ]; do sleep .05; done; exit 7"
        self.running = [daemon.submit(shell(script, gpus=2, **here)) for _ in range(2)]
        self.outputs = [eventually(lambda job=job: daemon.stdout(job)) for job in self.running]
        self.pids = " ".join(self.outputs).split()
        witness = f"for pid in {' '.join(self.pids)}; do ! grep -sv ') Z' /proc/$pid/stat; done"
        self.waiting = [
            daemon.submit(shell(f"({witness}; echo {number}) >>order", gpus=4, **here))
            for number in range(3)
        ]
        for job in self.running:
            eventually(
                lambda job=job: '"start"' in daemon.get(f"/v1/jobs/{job['id']}/eventlog").text
            )

    def finish(self):
        """The two that ran, once all five have ended, each in its turn and after one start."""
        daemon = self.daemon
        ended = [daemon.wait(job) for job in self.running]
        assert [daemon.wait(job)["result"] for job in self.waiting] == ["COMPLETED"] * 3
        assert (daemon.directory / "order").read_text() == "0\n1\n2\n"
        assert [daemon.stdout(job) for job in self.running] == self.outputs
        return ended


@each_damage
def test_a_damaged_end_of_the_databases_log_costs_only_its_last_write(serve, damage):
    daemon = serve("--topology", GPU_NODE)
    busy = Busy(daemon)
    assert daemon.http.post("/v1/nodes/node0/drain").json()["state"] == "drained"
    daemon.stop(kill=True)
    spoil(daemon.state / "skerry.db-wal", damage)

    daemon.start()

    assert "skerry.db-wal has a damaged end" in daemon.log
    assert all(map(is_alive, busy.pids))
    assert daemon.resources()["nodes"][0]["state"] == "up"
    (daemon.directory / "go").touch()
    assert [job["exit_code"] for job in busy.finish()] == [7, 7]


@pytest.mark.parametrize("damage", [bytes, *DAMAGE.values()], ids=["whole", *DAMAGE])
def test_the_jobs_of_a_dead_shepherd_are_gone_before_their_gpus_are_used_again(serve, damage):
    daemon = serve("--topology", GPU_NODE)
    busy = Busy(daemon)
    daemon.stop(kill=True)
    os.kill(daemon.shepherd(), signal.SIGKILL)
    eventually(lambda: not daemon.shepherd())
    spoil(daemon.state / "shepherd" / "journal", damage)
    assert all(map(is_alive, busy.pids))

    daemon.start()

    assert [job["reason"]["code"] for job in busy.finish()] == ["lost", "lost"]
    assert ("damaged" in daemon.log) == (damage is not bytes)


@pytest.mark.parametrize("writes", [3, 1500], ids=["first lap", "later lap"])
def test_the_log_of_a_killed_daemon_is_reported_only_if_damaged_and_then_once(
    tmp_path, caplog, writes
):
    def after_a_kill(source, name, damage=bytes):
        """Copies of an open database's files are what a kill would leave."""
        (tmp_path / name).write_bytes((tmp_path / source).read_bytes())
        (tmp_path / f"{name}-wal").write_bytes(damage((tmp_path / f"{source}-wal").read_bytes()))
        caplog.clear()
        return closing(open_database(tmp_path / name))

    with closing(open_database(tmp_path / "live")) as live:
        live.execute("PRAGMA synchronous = OFF")
        for number in range(writes):
            live.execute("REPLACE INTO settings VALUES ('last', ?)", (number,))
        with after_a_kill("live", "whole") as whole:
            assert whole.execute("SELECT value FROM settings").fetchone()[0] == writes - 1
            assert not caplog.text
        with after_a_kill("live", "zeroed", lambda data: data[:5000].ljust(len(data), b"\0")):
            assert "damaged end" in caplog.text
            with after_a_kill("zeroed", "again"):
                assert not caplog.text
