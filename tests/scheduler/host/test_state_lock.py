"""A state directory has one holder, whatever its file system makes of locks."""

import re
import signal
import subprocess

import pytest

from tests import needs
from tests.daemon import GPU_NODE, SKERRY, eventually

# Locks that always give ANSWER: 0 as if each process had a host to itself, else that error.
LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
enum { SETLK = 6 };
static int answer(void) { return (errno = ANSWER) ? -1 : 0; }
int flock(int fd, int how) { return answer(); }
int fcntl64(int fd, int command, void *argument) {
    int (*real)(int, int, ...) = dlsym(RTLD_NEXT, "fcntl");
    return command == SETLK ? answer() : real(fd, command, argument);
}
int fcntl(int fd, int command, void *argument) { return fcntl64(fd, command, argument); }
"""


def locks(directory, answer):
    library = directory / "locks.so"
    compiler = needs.program("gcc"), "-shared", "-fPIC", f"-DANSWER={answer}", "-xc", "-"
    subprocess.run([*compiler, "-o", library], input=LOCKS, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def on_host(name):
    needs.root()
    return [needs.program("unshare"), "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "-"]


@pytest.mark.parametrize(
    "words", [("serve",), ("start",), ("agent", "--join", "127.0.0.1:1")], ids=lambda w: w[0]
)
def test_without_file_locks_it_says_so_and_writes_no_database(tmp_path, words):
    env = locks(tmp_path, "ENOSYS") | {"SKERRY_JOIN_TOKEN": "x", "XDG_RUNTIME_DIR": str(tmp_path)}
    command = [*SKERRY, *words, "--state", tmp_path / "state", "--topology", GPU_NODE]

    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert done.returncode and re.search("cannot lock .* must have file locks", done.stderr)
    assert not (tmp_path / "state/skerry.db").exists()


def test_a_second_host_is_refused_until_the_first_is_silent_which_then_ends(serve, tmp_path):
    local = locks(tmp_path, 0)
    options = "--topology", GPU_NODE, "--exec", "none"
    first = serve(*options, env=local, prefix=on_host("first"))
    job = first.submit({"command": ["true"]}, urgency=0)
    start = [*SKERRY, "start", *options, "--state", first.state, "--", *SKERRY, "jobs", "--json"]

    def start_elsewhere():
        command = [*on_host("second"), *start]
        return subprocess.run(command, env=first.env, capture_output=True, text=True, check=False)

    assert f"another daemon is using {first.state} on first" in start_elsewhere().stderr
    assert first.job(job)["state"] == "SCHED"

    first.process.send_signal(signal.SIGSTOP)
    try:
        successor = start_elsewhere()
        left = (first.state / "skerry.db").read_bytes()
    finally:
        first.process.send_signal(signal.SIGCONT)

    assert job["id"] in successor.stdout, successor.stderr
    assert eventually(first.process.poll) == 1 and "another host took over" in first.log
    assert (first.state / "skerry.db").read_bytes() == left
    assert first.restart().job(job)["state"] == "SCHED"
    assert "no longer in use" not in first.log


def test_a_second_host_is_refused_while_the_jobs_of_a_stopped_daemon_run(serve, tmp_path):
    first = serve("--topology", GPU_NODE, env=locks(tmp_path, 0), prefix=on_host("first"))
    job = first.submit({"command": ["sh", "-c", "echo up; exec sleep 600"], "retries": 1})
    eventually(lambda: first.stdout(job))
    first.stop()
    start = [*on_host("second"), *SKERRY, "start", "--topology", GPU_NODE, "--state", first.state]

    refused = subprocess.run([*start, "true"], env=first.env, capture_output=True, text=True)

    assert f"jobs from {first.state} still run on first" in refused.stderr
    assert first.start().job(job)["attempt"] == 1
