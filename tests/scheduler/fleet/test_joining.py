"""Who may join, what they are told if not, and agents that misbehave."""

import asyncio
import os
import socket

import pytest
import zmq

from skerry.api.agent import join
from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.parser import parse
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.agent import session
from skerry.scheduler.fleet.link import LARGEST_FRAME
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartStarted
from skerry.scheduler.model.parts import Host, Launch
from skerry.scheduler.node.launch.layout import split
from skerry.scheduler.node.options import AgentOptions
from tests import needs
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.fleet.impostor import impostor, launch_in
from tests.scheduler.fleet.rig import (
    REHEARSE,
    SECRET,
    across,
    agents_address,
    fleet_in,
    start_sleepers,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with fleet_in(tmp_path_factory.mktemp("fleet"), *REHEARSE, "--node-timeout", "10m") as fleet:
        yield fleet.daemon


def port_of(daemon):
    return int(agents_address(daemon).rpartition(":")[2])


def node_named(daemon, name):
    return next(node for node in daemon.resources()["nodes"] if node["name"] == name)


def refusal_of(daemon, tmp_path, secret=SECRET, **options):
    where = [("127.0.0.1", port_of(daemon))]
    options = AgentOptions(join=where, topology=GPU_NODE, **{"state": tmp_path} | options)
    joining = join(options, secret, runtime=daemon.runtime, socket=daemon.runtime / "agent.sock")
    with pytest.raises(SkerryError) as refusal:
        asyncio.run(asyncio.wait_for(joining, 60))
    return str(refusal.value)


def test_an_agent_is_told_why_it_cannot_join(daemon, tmp_path):
    assert "does not have this join secret" in refusal_of(daemon, tmp_path, "another", name="a")
    assert "node0 is the daemon's own node" in refusal_of(daemon, tmp_path, name="node0")
    assert "is a daemon's state directory" in refusal_of(daemon, tmp_path, state=daemon.state)
    with impostor(daemon) as first:
        first.join("twin")
        assert "is already twin; choose another" in refusal_of(daemon, tmp_path, name="twin")
        assert node_named(daemon, "twin")["state"] == "up"


def test_an_agent_says_why_it_cannot_reach_the_daemon():
    async def complaint(port):
        with pytest.raises(session.UnreachableError) as failure:
            await session.find_daemon([("127.0.0.1", port)], 30)
        return str(failure.value)

    async def greet(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n")
        writer.close()

    async def complaints():
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            async with await asyncio.start_server(greet, "127.0.0.1", 0) as other:
                return [await complaint(each.getsockname()[1]) for each in (deaf, *other.sockets)]

    refused, foreign = asyncio.run(complaints())
    assert "nothing listens there" in refused and "not a daemon's --agents port" in foreign


def test_knowing_the_daemons_public_key_is_not_enough(daemon):
    with impostor(daemon, zmq.curve_keypair()) as stranger:
        assert stranger is None


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"version": 99}, "the daemon speaks protocol 2 and this agent 99"),
        ({"name": "a/b"}, "a name of 1 to"),
        ({"name": "a\x1b"}, "a printable string"),
        ({"address": "a; b"}, "'a; b' does not appear to be an IPv4 or IPv6 address"),
        ({"inventory": {"cpus": "x"}}, "not valid at /cpus"),
        ({"inventory": {"cpus": "0-4095", "gpus": [{"id": 4000}]}}, "than any machine has"),
    ],
)
def test_a_bad_hello_is_refused_with_its_fault(daemon, changes, why):
    with impostor(daemon) as agent:
        agent.hello(**{"name": "odd"} | changes)
        assert why in agent.next(protocol.Refused).why
    assert "odd" not in [node["name"] for node in daemon.resources()["nodes"]]


def test_a_root_daemon_takes_only_root_agents(daemon):
    needs.root()
    with impostor(daemon) as agent:
        agent.hello("plain", is_root=False)
        assert "start it as root" in agent.next(protocol.Refused).why


@pytest.mark.parametrize(
    "frame",
    [
        b"\xff\x00",
        b'{"ready": 1}\n',
        b'[["start"]]\n',
        b'[["reported", "NodeLost", {}, 0]]\n',
        b'[["reported", "PartEnded", {"part": [1, 1, 1], "at": 0, "status": 100}, 0]]\n',
        b'[["reported", "PartStarted", {"part": [1, 1], "at": 0}, 0]]\n',
        b'[["open", 1], ["open", 1]]\n',
        b'[["open", 1], ["data", 1]]\n' + bytes(1 << 20),
        b"[]\n" + bytes(LARGEST_FRAME),
    ],
    ids=lambda frame: repr(frame[:30]),
)
def test_a_frame_that_breaks_the_protocol_ends_only_that_session(daemon, frame):
    with impostor(daemon) as agent:
        agent.join("rogue")
        eventually(lambda: node_named(daemon, "rogue")["state"] == "up")
        agent.socket.send(frame)
        eventually(lambda: node_named(daemon, "rogue")["state"] == "down")
    assert daemon.run(across(["node0"], "echo", "well")) == "well\n"


def test_an_agent_is_believed_only_about_its_own_parts(daemon):
    job, _ = start_sleepers(daemon, ["node0"])
    key = PartKey(jobid.decode(job["id"]), 1, 0)
    with impostor(daemon) as agent:
        agent.join("liar")
        agent.say(protocol.Output(key, 0, 0), b"forged\n")
        agent.say(protocol.Reported.of(PartFailed(key, 0, "exec", "forged"), 0))
        agent.say(protocol.Reported.of(PartEnded(key, 0, 0), 0))
        agent.say(protocol.Ping(0))
        agent.next(protocol.Pong)
    daemon.cancel(job)
    assert daemon.wait(job)["result"] == "CANCELED"
    assert "forged" not in daemon.stdout(job)


def test_a_launch_is_sent_again_only_to_the_agent_that_has_the_journal(daemon):
    with impostor(daemon) as agent:
        served = agent.join("fickle")
        job = daemon.submit(across(["fickle"], "true"))
        key = agent.next(protocol.Start).part
    with impostor(daemon) as again:
        again.join("fickle", served=served)
        adopt = again.next(protocol.Adopt)
        assert (adopt.part, bool(launch_in(adopt))) == (key, True)
    eventually(lambda: node_named(daemon, "fickle")["state"] == "down")
    with impostor(daemon) as reinstalled:
        reinstalled.join("fickle", served=served, identity="new")
        adopt = reinstalled.next(protocol.Adopt)
        assert (adopt.part, bool(launch_in(adopt))) == (key, False)
        reinstalled.say(protocol.Leave())
        assert daemon.wait(job)["result"] == "FAILED"


def test_only_jobs_that_may_run_again_are_leased(daemon):
    with impostor(daemon) as agent:
        agent.join("tenant", inventory={"cpus": "0-7"})
        jobs = []

        def is_leased(system, **params):
            jobs.append(daemon.submit(across(["tenant"], "true", **system), **params))
            start = agent.next(protocol.Start)
            agent.say(protocol.Reported.of(PartStarted(start.part, 0), 0))
            return launch_in(start)["is_leased"]

        assert not is_leased({})
        assert is_leased({"retries": 1}) and is_leased({"preemptible-after": 0})
        for retries in 0, 1:
            is_leased({"nested": True, "retries": retries})
            assert is_leased({}, instance=jobs[-1]["id"]) == bool(retries)
        for job in jobs:
            daemon.cancel(job)
        agent.say(protocol.Leave())
        agent.next(protocol.Dismissed)


def test_what_a_node_is_sent_does_not_grow_with_the_job():
    def longest_order(nodes):
        jobspec = parse({"command": ["true"], "nodes": nodes, "tasks": 2 * nodes})
        cluster = load_cluster(GPU_NODE, nodes=nodes)
        allocation = Matcher(cluster).match(jobspec.request, State(cluster))
        hosts = tuple(Host(node.name, node.inventory) for node in cluster.nodes)
        launch = Launch(1, 1, jobspec, allocation, hosts, os.geteuid(), None, "", "")
        return max(len(protocol.pack_launch(each, "")) for each in split(launch))

    assert longest_order(2000) < longest_order(2) + 50
