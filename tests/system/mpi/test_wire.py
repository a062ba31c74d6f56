"""What a task hears on PMI_FD, and what becomes of one that abuses it."""

import math
import os
import resource
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec import jobid
from skerry.scheduler.node.launch import plan
from tests.scheduler.node.rig import Rig, job, keys, python, task
from tests.system.mpi.jobs import speaker

pytestmark = pytest.mark.slow

OPEN_SOCKETS = python(
    "import os; fds = {n: f'/proc/self/fd/{n}' for n in os.listdir('/proc/self/fd')}\n"
    "held = [f'{n}={os.readlink(p)}' for n, p in fds.items() if int(n) > 2 and os.path.exists(p)]\n"
    "os.write(1, (' '.join([os.environ.get('PMI_FD', 'none'), *held]) + '\\n').encode())"
)


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    """One runner and shepherd for the tests that change neither."""
    rig = Rig(tmp_path_factory.mktemp("node"))
    yield rig.open()
    rig.dispose()
    assert not any("Traceback" in log.read_text() for log in rig.state.glob("shepherd*/log"))


def tasks(command, count=2, **options):
    return job(task(command, count=count), **{"exit_timeout": math.inf} | options)


def test_the_usual_exit_timeout_follows_a_success_only_if_pmi_was_used(common, monkeypatch):
    monkeypatch.setattr(plan, "USUAL_EXIT_TIMEOUT", 0.1)
    uses = speaker("init(); barrier(); ask('cmd=finalize'); time.sleep(100 * rank)")

    assert common.run(tasks(uses, exit_timeout=None)).failure.type == "exit-timeout"
    assert common.run(tasks("sleep 0.$((5 * PMI_RANK))", exit_timeout=None)).failure is None


def sockets_of(pid):
    return sum(str(fd.readlink()).startswith("socket:") for fd in Path(f"/proc/{pid}/fd").iterdir())


def test_each_request_gets_its_reply(common):
    spawn = "mcmd=spawn\nnprocs=1\ntotspawns=2\nspawnssofar={}\narg1=cmd=abort\nendcmd"
    launch = job("true", pmi=True)
    versions = "pmi_version=1 pmi_subversion=1"
    dialogue = [
        ("cmd=init pmi_version=2 pmi_subversion=0", f"response_to_init rc=-1 {versions}"),
        (" pmi_subversion=1  cmd=init x=y pmi_version=1 ", f"response_to_init rc=0 {versions}"),
        ("cmd=get_maxes", "maxes rc=0 kvsname_max=64 keylen_max=64 vallen_max=1024"),
        ("cmd=get_appnum", "appnum rc=0 appnum=0"),
        ("cmd=get_my_kvsname", f"my_kvsname rc=0 kvsname={jobid.encode(launch.job)}"),
        ("cmd=get_universe_size", "universe_size rc=0 size=1"),
        ("cmd=get kvsname=x key=PMI_process_mapping", "get_result rc=0 value=(vector,(0,1,1))"),
        ("cmd=get kvsname=x key=PMI_hwloc_xmlfile", "get_result rc=4"),
        ("cmd=put kvsname=x key=-a/[1] value= cmd=b \xff\x85 ", "put_result rc=0"),
        (f"cmd=put kvsname=x key={'k' * 65} value=1", "put_result rc=4"),
        (f"cmd=put kvsname=x key=k value={'v' * 1025}", "put_result rc=6"),
        ("cmd=barrier_in", "barrier_out rc=0"),
        ("cmd=get kvsname=x key=-a/[1]", "get_result rc=0 value= cmd=b \xff\x85 "),
        ("cmd=lookup_name service=s", "lookup_result rc=-1 msg=not_supported"),
        (f"{spawn.format(1)}\n{spawn.format(2)}", "spawn_result rc=-1"),
        ("cmd=finalize", "finalize_ack rc=0"),
    ]  # fmt: skip
    command = speaker(f"for line in {[line for line, _ in dialogue]!a}: say(ask(line))")
    outcome = common.run(replace(launch, jobspec=launch.jobspec._replace(tasks=(task(command),))))
    assert outcome.stdout.split("\n")[:-1] == [f"cmd={reply}" for _, reply in dialogue]
    assert (outcome.status, outcome.failure) == (0, None)


@pytest.mark.parametrize(
    "way",
    [{}, {"stdin": os.devnull}, {"rlimits": (("nofile", 20),)}],
    ids=["direct", "forked", "limited"],
)
def test_a_task_inherits_its_own_socket_and_no_other(common, way):
    lines = [line.split() for line in common.run(tasks(OPEN_SOCKETS, 3, **way)).stdout.splitlines()]
    assert [len(words) for words in lines] == [2, 2, 2]
    assert all(held.startswith(f"{number}=socket:") for number, held in lines)
    assert len({held for _, held in lines}) == 3


def test_a_contained_task_has_its_socket(contained):
    outcome = contained.run(tasks(speaker("barrier(); say(size)")))
    assert outcome.stdout == "2\n2\n"


@pytest.mark.parametrize(
    ("count", "options"), [(1, {}), (2, {"pmi": False}), (2, {"nested": "skerry"})]
)
def test_some_jobs_get_no_pmi(common, count, options):
    launch = tasks(OPEN_SOCKETS, count, **options)
    assert set(common.start(launch)) == {"none"}
    common.runner.stop(*keys(launch))  # A script's part stays until the daemon dismisses it.
    common.wait(launch)


def test_more_tasks_than_the_shepherds_soft_limit_meet_and_leave_nothing_open(node):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.prlimit(node.shepherd, resource.RLIMIT_NOFILE, (300, hard))
    before = sockets_of(node.shepherd)
    script = "echo cmd=barrier_in >&$PMI_FD; read -u $PMI_FD reply; echo $reply $(ulimit -n)"
    outcome = node.run(tasks(["bash", "-c", script], 320))
    assert outcome.stdout == "cmd=barrier_out rc=0 300\n" * 320
    assert sockets_of(node.shepherd) == before


@pytest.mark.parametrize(
    ("abuse", "words"),
    [
        ("send('hello \\x1b[2J')", "sent 'hello \\x1b[2J' to PMI_FD, which is no PMI-1 request"),
        ("send('cmd=dance')", "sent the unknown command 'dance'"),
        ("while True: os.write(fd, b'x' * 65536)", "sent a line of over 4096 bytes"),
        ("while True: send('cmd=get_maxes')", "without reading the replies"),
        ("send('cmd=barrier_in\\ncmd=barrier_in')", "while it was in a barrier"),
        ("while True: put(time.time(), '\\xff' * 1024)", "share of the job's 16 MiB"),
    ],
)
def test_abuse_ends_that_job_alone(common, abuse, words):
    shepherd = common.shepherd
    failure = common.run(tasks(speaker(f"if rank:\n {abuse}\ntime.sleep(600)"))).failure
    assert failure.type == "mpi"
    assert failure.note.startswith("task 1 ")
    assert words in failure.note
    assert common.run(tasks(speaker("barrier()"))).status == 0
    assert common.shepherd == shepherd


@pytest.mark.parametrize(
    ("words", "code"), [("exitcode=-1 message=a b", 255), ("exitcode=x", 1), ("", 1)]
)
def test_an_abort_is_heard_although_its_task_exits_at_once(common, words, code):
    outcome = common.run(
        tasks(speaker(f"init(); send('cmd=abort {words}') if rank else time.sleep(600)"))
    )
    assert (outcome.failure.type, outcome.status) == ("mpi-abort", code << 8)


def test_a_task_that_closes_its_socket_is_not_waited_for(common):
    failure = common.run(
        tasks(speaker("os.close(fd) if rank else barrier(); time.sleep(600)"))
    ).failure
    assert failure.note.startswith("task 1 closed PMI_FD while others waited")


def test_tasks_that_ignore_pmi_may_end_at_different_times(common, tmp_path):
    script = f"""[ $PMI_RANK = 0 ] && echo $$ > {tmp_path}/pid && exit 3
    until [ -s {tmp_path}/pid ] && ! kill -0 $(cat {tmp_path}/pid); do sleep 0.01; done
    echo late"""
    outcome = common.run(tasks(script))
    assert (outcome.failure, outcome.status, outcome.stdout) == (None, 3 << 8, "late\n")


def test_tasks_that_are_being_stopped_can_still_finalize(node):
    node.open(grace=600)
    source = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
init(); say("ready"); signal.sigwait([signal.SIGTERM]); barrier(); ask("cmd=finalize")"""
    launch = tasks(speaker(source))
    node.start(launch, words=2)
    node.runner.stop(keys(launch)[0])
    assert node.wait(launch).status == 0
