"""The bytes of the protocol and the journal, and what becomes of a message that is not known."""

import asyncio
import json
import socket
from typing import get_args

import pytest

from skerry.scheduler.model.events import PartKey, PartStarted
from skerry.scheduler.node.client import Handshake, Place, ShepherdClient
from skerry.scheduler.node.shepherd import journal, protocol
from skerry.scheduler.node.shepherd.protocol import REPLIES, REQUESTS, Unknown
from tests.scheduler.node.rig import job

KEY = PartKey(7, 1, 0)

# A running shepherd outlives an upgrade, so renaming a class or moving a field here breaks jobs.
FORMATS = [
    (
        protocol.Request,
        """launch key plan; adopt key plan; forget key; follow key after plan until; recall key;
        reclaim key; stop key signal least_grace; warn key signal;
        limit key duration warnings; kill key type note; disown key; pass key round pairs;
        open contains directory lineage temporary mark; adopted; renew until; check until; giveup;
        inspect number jobs; signal number deliveries;
        errand uid group umask read empty append until number""",
    ),
    (
        protocol.Reply,
        """began key at; started key at ports; failed key at type note bad_cpus;
        noted key note is_loss; barrier key round pairs parties;
        exited key; ended key at status notes usage spooled;
        returned key until; hello version revision; busy pid;
        opened keys journal_incomplete abilities ended former_state has_instances lacks_successors;
        health trouble answers_check; answer number parts; signaled number misses;
        erranddone number error text unwritten; rejected what""",
    ),
    (
        journal.Record,
        """begun key tag tmpdir cleanup; ended key reports; forgotten key; trusted;
        spares prefix""",
    ),
]


@pytest.mark.parametrize(("union", "forms"), FORMATS, ids=["requests", "replies", "records"])
def test_every_message_has_its_form_and_survives_being_cut_anywhere(union, forms):
    codec, unread = protocol.Codec(union), bytearray()
    keys = "key", "after"
    sent = [kind(*(KEY if f in keys else f for f in kind._fields)) for kind in get_args(union)]
    line = codec.encode(sent)
    expected = [[[*KEY] if w in keys else w for w in form.split()] for form in forms.split(";")]
    assert json.loads(line) == expected
    received = [one for byte in line for one in codec.decode(bytes([byte]), unread)]
    assert [(type(one), one) for one in received] == [(type(one), one) for one in sent]


@pytest.mark.parametrize(
    "raw", [["stpo", KEY, 1], ["stop", KEY], ["forget", KEY, "secret"], ["forget", 7], [], 7, [[]]]
)
def test_a_strange_message_is_unknown_and_its_fields_are_not_quoted(raw):
    loaded = REQUESTS.load(raw)
    assert type(loaded) is Unknown and "secret" not in loaded.what


def test_an_earlier_revision_gets_only_what_it_understands():
    requests = [
        protocol.Open(True, "/state/shepherd", "lineage", "/tmp", "mark"),
        protocol.Check(1.0),
        protocol.Adopt(KEY, {"tasks": []}),
        protocol.Warn(KEY, 10),
        protocol.Stop(KEY, 10, 30),
        protocol.Adopted(),
    ]
    expected = [["open", True], ["adopt", KEY, None], ["stop", KEY], ["adopted"]]
    assert protocol.dump_for(1, requests) == expected


def test_the_shepherd_rejects_an_unknown_request_aloud_and_serves_on(node):
    running = job("echo up; exec sleep 600")
    node.start(running)
    node.close()
    address = json.loads((node.state / "shepherd" / protocol.ADDRESS_FILE).read_text())
    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as lines:
        peer.connect(address["sockets"][0])
        lines.readline()
        peer.sendall(protocol.json_line([["stpo", [running.job, 1, 0], 1], ["inspect", 1, None]]))
        rejected, answer = REPLIES.decode(lines.readline(), bytearray())
    assert (type(rejected), rejected.what, len(answer.parts)) == (protocol.Rejected, "'stpo'", 1)
    assert "'stpo'" in (node.state / "shepherd" / "log").read_text()


def test_an_unknown_reply_is_logged_and_ends_no_part(tmp_path, caplog):
    async def hear(*messages):
        heard, (ours, theirs) = asyncio.Queue(), socket.socketpair()
        place, loop = Place(tmp_path, tmp_path, False, ""), asyncio.get_running_loop()
        client = ShepherdClient(loop, place, heard.put_nowait, lambda: None)
        with theirs:
            streams = await asyncio.open_unix_connection(sock=ours)
            client.open((*streams, socket.socket(socket.AF_UNIX), Handshake()))
            client.launch(KEY, "a plan")
            theirs.sendall(protocol.json_line(messages))
            try:
                return await heard.get()
            finally:
                await client.close()

    strange = ["paused", KEY, 1.0, 0, [], None], ["rejected", "'resize'"]
    assert asyncio.run(hear(*strange, ["started", KEY, 2.0])) == PartStarted(KEY, 2.0)
    assert "paused" in caplog.text and "resize" in caplog.text
