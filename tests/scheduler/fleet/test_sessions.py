"""The hub and its agents on virtual time: messages that are lost, late or repeated, and leases."""

import asyncio
import random

import orjson
import pytest

from skerry.jobspec.parser import parse
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.link import LARGEST_FRAME, Link, encode
from skerry.scheduler.model.errors import NodeError
from skerry.scheduler.model.events import PartAtBarrier, PartFailed, PartKey
from skerry.scheduler.model.submission import Submission
from tests.scheduler.daemon.rig import USER, Rig
from tests.scheduler.fleet.impostor import introduction
from tests.scheduler.fleet.memory import GRACE, LEASE, STOPPING, TIMEOUT, MemoryFleet
from tests.scheduler.fleet.rig import across

AGAIN = {"retries": 1, "retry_delay": 0}
BY_HOSTFILE = {"taskmap": {"scheme": "hostfile", "value": "/hosts"}}
REJOINING = 2  # seconds; an agent pauses for less between tries


@pytest.fixture
def fleet(tmp_path):
    with MemoryFleet(tmp_path) as fleet:
        yield fleet


def submit_across(fleet, machines, **options):
    jobspec = parse(across([each.name for each in machines], "true", **options))
    (job,) = fleet.run(fleet.daemon.submit(Submission([jobspec], user=USER)))
    return job


def reason(fleet, job):
    return fleet.store.reader.job(job).ending


def end(fleet, machine, status=0):
    (key,) = machine.shepherd.launches
    fleet.time.call(machine.shepherd.end, key, status)


def test_a_silent_node_is_down_after_the_timeout_and_lost_after_the_grace(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    node.cable.partition()
    fleet.time.advance(TIMEOUT - 1)
    assert node.why_down is None
    fleet.time.advance(2)
    assert node.why_down == "it has been silent for 15s"
    fleet.time.advance(GRACE - 2)
    assert fleet.states(job) == ["RUN"]
    fleet.time.advance(2)
    assert reason(fleet, job)["message"] == "lost its node n1, silent for 1m"


def test_a_node_that_was_lost_stays_down_until_its_stale_tasks_are_gone(fleet):
    node, _ = fleet.join("n1"), fleet.submit(cores=4)
    node.cable.partition()
    fleet.time.advance(LEASE + 1)
    waiting = fleet.submit(cores=4)
    node.cable.heal()
    while node.why_down != "it is ending the tasks of jobs that it lost":
        fleet.time.advance(0.1)
    assert fleet.states(waiting) == ["SCHED"]
    fleet.time.advance(STOPPING)
    assert [key.job for key in node.shepherd.launches] == [waiting]


@pytest.mark.parametrize("fate", ["dropped", "late"])
def test_a_launch_that_goes_astray_starts_once(fleet, fate):
    node = fleet.join("n1")
    node.cable.partition()
    job = fleet.submit()
    fleet.time.advance(TIMEOUT / 3)
    if fate == "dropped":
        node.cable.reset()
    node.cable.heal()
    node.cable.reset()
    fleet.time.advance(REJOINING)
    assert node.shepherd.starts == {PartKey(job, 1, 1): 1}


def test_a_launch_that_is_cancelled_before_it_arrives_never_starts(fleet):
    node = fleet.join("n1")
    node.cable.partition()
    fleet.cancel(job := fleet.submit())
    node.cable.reset()
    node.cable.heal()
    fleet.time.advance(REJOINING)
    assert (fleet.states(job), node.shepherd.starts) == (["CANCELED"], {})


def test_a_launch_that_arrives_after_its_job_was_given_up_never_starts(fleet):
    node = fleet.join("n1")
    node.cable.partition()
    job = fleet.submit()
    fleet.time.advance(LEASE + 1)
    node.cable.heal()
    fleet.time.advance(REJOINING)
    assert (fleet.states(job), node.shepherd.starts, node.why_down) == (["FAILED"], {}, None)


def test_a_jobspec_is_sent_again_after_another_and_in_each_session(fleet):
    node = fleet.join("n1")
    one, other = (parse({"command": [name]}) for name in ("one", "other"))
    for jobspecs in [one, one, other, one], [one]:
        fleet.run(fleet.daemon.submit(Submission(jobspecs, user=USER)))
        started = [each.jobspec.document for each in node.shepherd.launches.values()]
        assert started == [each.document for each in jobspecs]
        for key in list(node.shepherd.launches):
            fleet.time.call(node.shepherd.end, key)
        node.stop()
        node.start()


def test_a_stop_that_is_dropped_is_sent_again(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    node.cable.partition()
    fleet.cancel(job)
    node.cable.reset()
    node.cable.heal()
    fleet.time.advance(REJOINING + STOPPING)
    assert (fleet.states(job), node.shepherd.launches) == (["CANCELED"], {})


def test_an_end_that_is_dropped_is_repeated_with_its_time_and_its_output(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    (key,) = node.shepherd.launches
    node.shepherd.write(key, b"heard\n")
    fleet.time.advance(1)
    node.cable.partition()
    node.shepherd.write(key, b"dropped\n")
    end(fleet, node, 3 << 8)
    ended_at = fleet.now
    fleet.time.advance(30)
    node.cable.reset()
    node.cable.heal()
    fleet.time.advance(REJOINING)
    record = fleet.store.reader.job(job)
    assert (record.public["exit_code"], fleet.stdout(job)) == (3, b"heard\ndropped\n")
    assert record.public["t_inactive"] == pytest.approx(ended_at, abs=0.01)
    assert not node.shepherd.reports


def test_an_end_that_is_repeated_frees_nothing_twice(fleet):
    node = fleet.join("n1")
    node.cable.repeats = b'[["reported"'
    jobs = [fleet.submit(cores=4) for _ in range(3)]
    end(fleet, node)
    assert fleet.states(*jobs) == ["COMPLETED", "RUN", "SCHED"]
    assert node.why_down is None


def test_output_that_is_repeated_ends_the_session_and_is_kept_once(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    node.cable.repeats = b'[["output"'
    node.shepherd.write(*node.shepherd.launches, b"once\n")
    fleet.time.advance(0.05)
    assert node.why_down == "its agent broke the protocol: it sent output out of order"
    fleet.time.advance(REJOINING)
    assert (fleet.stdout(job), node.why_down) == (b"once\n", None)


def test_a_leased_job_freezes_before_it_runs_elsewhere_and_never_thaws(fleet):
    away = fleet.join("away")
    plain, leased = fleet.submit(), fleet.submit(**AGAIN)
    other = fleet.join("other")
    away.cable.partition()
    while not other.shepherd.launches:
        was_working = [key.job for key in away.shepherd.working()]
        fleet.time.advance(0.5)
    assert was_working == [plain]
    away.cable.heal()
    for _ in range(100):
        fleet.time.advance(0.05)
        assert leased not in [key.job for key in away.shepherd.working()]
    assert (away.why_down, away.shepherd.launches) == (None, {})


def test_a_leased_job_thaws_if_its_node_is_back_in_time(fleet):
    node, job = fleet.join("n1"), fleet.submit(**AGAIN)
    node.cable.partition()
    fleet.time.advance(LEASE - 4)
    assert not node.shepherd.working()
    node.cable.heal()
    fleet.time.advance(REJOINING)
    assert node.shepherd.working() == [PartKey(job, 1, 1)]


def test_a_daemon_with_a_shorter_grace_still_waits_for_the_last_ones_lease(fleet):
    away, _ = fleet.join("away"), fleet.submit(**AGAIN)
    other = fleet.join("other")
    away.cable.partition()
    fleet.restart(node_timeout=3, node_grace=1)
    fleet.time.advance(LEASE - 1)
    assert not other.shepherd.launches
    fleet.time.advance(2)
    assert other.shepherd.launches and not away.shepherd.working()


def test_an_agent_that_is_stopped_says_so(fleet):
    node = fleet.join("n1")
    node.stop()
    fleet.time.advance(1)
    assert node.why_down == "its agent was stopped"


def test_a_stalled_daemon_blames_no_agent(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    node.cable.partition()
    fleet.time.stall(10 * LEASE)
    fleet.time.advance(1)
    assert (node.why_down, fleet.states(job)) == (None, ["RUN"])


def test_a_daemon_restarted_without_agents_waits_for_them(fleet):
    node, job = fleet.join("n1"), fleet.submit()
    fleet.listen = None
    fleet.restart(agents=None)
    fleet.time.advance(10 * LEASE)
    assert (node.why_down, fleet.states(job)) == ("the daemon has no --agents", ["RUN"])


def test_a_passing_node_is_removed_when_it_is_lost_and_its_rank_is_used_again(fleet):
    passing = fleet.join("passing", leave=True)
    passing.cable.partition()
    fleet.time.advance(LEASE + 1)
    fleet.join("next")
    assert {rank: each.name for rank, each in fleet.runtime.hub.registry.by_rank.items()} == {
        1: "next"
    }


def test_an_admins_verbs_reach_an_agent_as_they_do_the_daemons_own_node(fleet):
    node, hub = fleet.join("n1"), fleet.runtime.hub
    cleared = []
    fleet.nodes.clear = lambda: cleared.append(0)
    node.shepherd.clear = lambda: cleared.append(1)
    for rank in 0, 1:
        fleet.run(hub.undrain(rank))
    assert cleared == [0, 1]
    with pytest.raises(NodeError, match="n1: a rehearsal has no hardware to rescan"):
        fleet.run(hub.rescan(1))
    with pytest.raises(NodeError, match="is the daemon's own node"):
        fleet.run(hub.remove(0))
    node.cable.partition()
    asking = fleet.time.start(hub.rescan(1))
    node.cable.reset()
    with pytest.raises(NodeError, match="n1: its agent's connection closed"):
        asking.result()


def test_a_job_that_is_cancelled_while_its_hostfile_is_read_never_starts(fleet):
    node = fleet.join("n1")
    node.shepherd.files["/hosts"] = "n1"
    cancelled, kept = (submit_across(fleet, [node], shell=BY_HOSTFILE) for _ in range(2))
    fleet.cancel(cancelled)
    fleet.time.advance(5)
    assert fleet.states(cancelled, kept) == ["CANCELED", "RUN"]
    assert [key.job for key in node.shepherd.starts] == [kept]


def test_a_hostfile_is_asked_for_again_if_the_node_is_out_of_touch(fleet):
    node = fleet.join("n1")
    node.shepherd.files["/hosts"] = "n1"
    job = submit_across(fleet, [node], shell=BY_HOSTFILE)
    node.cable.reset()
    fleet.time.advance(REJOINING + 2)
    assert node.shepherd.starts == {PartKey(job, 1, 1): 1}


def test_a_hostfile_is_looked_for_in_the_home_on_the_jobs_node(fleet):
    node = fleet.join("n1")
    node.shepherd.files["hosts"] = "n1"
    submit_across(fleet, [node], shell={"taskmap": {"scheme": "hostfile", "value": "hosts"}})
    fleet.time.advance(2)
    assert node.shepherd.starts


def test_a_hostfile_that_is_too_large_to_send_fails_its_job_and_not_the_session(fleet):
    node = fleet.join("n1")
    node.shepherd.files["/hosts"] = "\0" * (LARGEST_FRAME // 4)  # JSON takes six bytes for each
    job = submit_across(fleet, [node], shell=BY_HOSTFILE)
    fleet.time.advance(2)
    assert "n1: its answer is too large to send" in reason(fleet, job)["message"]
    assert node.why_down is None


def test_a_job_of_several_nodes_starts_by_its_hostfile_after_a_restart(fleet):
    async def read(hostfile, uid):
        await asyncio.sleep(1)
        return "n2 n1"

    nodes, fleet.nodes.read = (fleet.join("n1"), fleet.join("n2")), read
    job = submit_across(fleet, nodes, shell=BY_HOSTFILE)
    fleet.restart(kill=True)
    fleet.time.advance(REJOINING)
    ranks = [each.layout.ranks for node in nodes for each in node.shepherd.launches.values()]
    assert (fleet.states(job), ranks) == (["RUN"], [(1,), (0,)])


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_hostfile_is_read_again_in_a_rehearsal_unless_a_part_has_begun(tmp_path, has_begun):
    async def read(hostfile, uid):
        await asyncio.sleep(1)
        return "node1 node0"

    with Rig(tmp_path, nodes=2) as rig:
        adopted, rig.nodes.read = [], read
        jobspec = parse(across(["node0", "node1"], "true", shell=BY_HOSTFILE))
        (job,) = rig.run(rig.daemon.submit(Submission([jobspec], user=USER)))
        rig.nodes.adopt = lambda part, launch, _: adopted.append(launch and launch.layout.ranks)
        rig.nodes.inherited = lambda: [PartKey(job, 1, 0)] * has_begun
        rig.restart(kill=True)
        assert adopted == ([None, None] if has_begun else [(1,), (0,)])


@pytest.mark.parametrize(
    ("claim", "result"),
    [
        (lambda key: PartAtBarrier(key, 0, {"status": "0"}, 0), "COMPLETED"),
        (lambda key: PartFailed(key, 0, "wait-timeout", "it waited"), "FAILED"),
    ],
)
def test_news_of_a_script_that_a_job_does_not_have_does_not_stop_the_daemon(fleet, claim, result):
    node, job = fleet.join("n1"), fleet.submit()
    fleet.time.call(node.shepherd.say, claim(PartKey(job, 1, 1)))
    end(fleet, node)
    assert fleet.states(job) == [result]


def test_a_connection_brings_only_one_node(fleet):
    frames = []
    hellos = [protocol.Hello(protocol.VERSION, encode(introduction(name))) for name in "ab"]
    frame = bytes(encode(hellos)) + b"\n"
    fleet.time.call(lambda: fleet.network.on_frame(Link(frames.append), frame))
    assert frames == [b'[["again"]]\n']
    assert [fleet.join(name).why_down for name in "ab"] == [None, None]


def test_a_node_that_is_lost_before_it_empties_a_file_of_several_jobs_starts_none(fleet):
    node = fleet.join("n1")
    jobspec = parse(across(["n1"], "true", shell={"output": {"stdout": {"path": "/out"}}}))
    node.cable.partition()
    jobs = fleet.run(fleet.daemon.submit(Submission([jobspec, jobspec], user=USER)))
    fleet.time.advance(LEASE + 2)
    node.cable.heal()
    fleet.time.advance(REJOINING)
    assert fleet.states(*jobs) == ["FAILED", "FAILED"]
    assert (node.shepherd.files, node.shepherd.starts, node.why_down) == ({}, {}, None)


def test_no_node_starts_before_all_have_emptied_a_file_that_they_share(fleet):
    quick, slow = nodes = fleet.join("quick"), fleet.join("slow")
    slow.cable.partition()
    submit_across(fleet, nodes, shell={"output": {"stdout": {"path": "/out"}}})
    slow.cable.reset()
    fleet.time.advance(10)
    assert (quick.shepherd.files, quick.shepherd.starts) == ({"/out": ""}, {})
    slow.cable.heal()
    fleet.time.advance(REJOINING + 1)
    assert slow.shepherd.files == {"/out": ""}
    for node in nodes:
        (launch,) = node.shepherd.launches.values()
        assert "stdout" in launch.appends


def test_with_exec_none_a_job_holds_its_grant_with_no_layout_and_no_agent(tmp_path):
    with MemoryFleet(tmp_path, scripted=False, exec="none") as fleet:
        nodes = fleet.join("n1"), fleet.join("n2")
        jobspec = across(
            ["n1", "n2"], "true", shell={"taskmap": {"scheme": "hostfile", "value": "x"}}
        )
        jobspec["attributes"]["system"]["duration"] = 100
        (job,) = fleet.run(fleet.daemon.submit(Submission([parse(jobspec)], user=USER)))
        fleet.time.advance(50)
        fleet.restart()
        fleet.time.advance(49)
        assert fleet.states(job) == ["RUN"]
        fleet.time.advance(2)
        assert fleet.states(job) == ["COMPLETED"]
        assert not any(node.shepherd.starts for node in nodes)


def test_an_agent_of_the_release_can_read_why_it_is_refused(fleet):
    frames, hello = [], orjson.dumps([["hello", 1, introduction("old")]]) + b"\n"
    fleet.time.call(lambda: fleet.network.on_frame(Link(frames.append), hello))
    why = "the daemon speaks protocol 2 and this agent 1; install the same Skerry on both"
    assert frames == [orjson.dumps([["refused", why]]) + b"\n"]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_no_part_starts_twice_and_no_two_attempts_overlap(fleet, seed):
    chance, nodes = random.Random(seed), [fleet.join(f"n{number}") for number in range(3)]
    jobs, written = [], {}

    def work(node):
        for key in node.shepherd.working():
            node.shepherd.write(key, line := b"%d\n" % chance.getrandbits(40))
            written[key] = written.get(key, b"") + line
            if chance.random() < 0.3:
                fleet.time.call(node.shepherd.end, key)

    def submit(node):
        cores = chance.randint(1, 4)
        jobs.append(fleet.submit(cores=cores, **chance.choice([{}, AGAIN | {"retries": 9}])))

    blows = [
        lambda node: node.cable.partition(),
        lambda node: node.cable.heal(),
        lambda node: node.cable.reset(),
        lambda node: (node.stop(), node.start()),
        lambda node: fleet.restart(kill=True),
    ]
    for _ in range(60):
        chance.choice([*blows, *[submit, work] * 3])(chance.choice(nodes))
        for _ in range(chance.choice([0, 1, 4, 30])):
            fleet.time.advance(1)
            working = [key.job for node in nodes for key in node.shepherd.working()]
            assert len(working) == len(set(working))
    for node in nodes:
        node.cable.heal()
    while {"RUN", "SCHED", "CLEANUP"} & set(fleet.states(*jobs)):
        fleet.time.advance(REJOINING)
        for node in nodes:
            work(node)
    fleet.time.advance(REJOINING + STOPPING)

    assert {count for node in nodes for count in node.shepherd.starts.values()} == {1}
    assert not any(node.shepherd.reports or node.why_down for node in nodes)
    for record in map(fleet.store.reader.job, jobs):
        if record.public["result"] == "COMPLETED":
            attempt = record.public["attempt"]
            (last,) = (v for k, v in written.items() if k[:2] == (record.id, attempt))
            output = fleet.stdout(record.id)
            assert output.endswith(last) and len(set(output.split())) == len(output.split())
        else:
            assert record.ending["code"] == "node_lost"
