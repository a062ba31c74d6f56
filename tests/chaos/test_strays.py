"""Children of a job, through the daemon."""

import pytest

from tests.daemon import eventually
from tests.shapes import shell

pytestmark = pytest.mark.slow

# Both hold stdout open, and the second takes a while to obey SIGTERM.
SLOW_TO_DIE = "trap 'sleep .3; exit' TERM; echo $$; touch ready; while :; do sleep .05; done"
CHILDREN = 'sleep 600 & echo $!; (env -i setsid sh -c "$1" &)'
UNTIL_GO = "until [ -e go ]; do sleep .02; done"


@pytest.mark.parametrize("containment", ["auto", "off"])
def test_children_die_with_their_job_and_only_then_does_the_next_start(
    serve, tmp_path, containment
):
    daemon = serve("--containment", containment)
    for result in "CANCELED", "COMPLETED":
        cwd = tmp_path / result
        cwd.mkdir()
        everything = {"nodes": 1, "exclusive": True, "cwd": str(cwd)}
        command = ["sh", "-c", f"{CHILDREN}; {UNTIL_GO}", "sh", SLOW_TO_DIE]
        parent = daemon.submit({"command": command, **everything})
        eventually((cwd / "ready").exists)
        background, detached = daemon.stdout(parent).split()
        after = daemon.submit(shell(f"ls -d /proc/{background} /proc/{detached}", **everything))

        daemon.cancel(parent) if result == "CANCELED" else (cwd / "go").touch()

        assert daemon.wait(parent)["result"] == result
        assert (daemon.wait(after)["exit_code"], daemon.stdout(after)) == (2, "")
