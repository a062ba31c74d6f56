"""Streams of events, with no HTTP, on a clock that the test drives."""

import asyncio

import orjson
import pytest

from skerry.scheduler.model.errors import ForeignCursorError
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import limits
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import EventFilter
from tests.scheduler.service.users import ADA, BOB, end, submit


def as_line(id, event):
    return orjson.dumps([id and id.decode(), event]) + b"\n"


def listen(rig, caller=None, since="start", *, follow=False):
    """Returns the task that reads a stream, and the list that it fills with (id, event)."""
    services, heard = rig.runtime.services, []

    async def read():
        who = caller or services.access.owner
        async for chunk in services.events.stream(
            who, EventFilter(since=since, follow=follow), as_line
        ):
            heard.extend(map(orjson.loads, chunk.splitlines()))

    async def start():
        return asyncio.create_task(read())

    return rig.run(start()), heard


def read_all(rig, *how):
    task, heard = listen(rig, *how)
    rig.run(asyncio.wait_for(task, None))
    return [(id, event) for id, event in heard if event]


def test_a_stream_resumes_after_any_event_also_across_a_restart(in_process):
    rig = in_process()
    for _ in range(2):
        rig.cancel(rig.submit(dependencies=["begin-time:4000000000"]))
    whole = read_all(rig)
    assert [event["name"] for _, event in whole].count("clean") == 2

    rig.restart()

    for index, (id, _) in enumerate(whole):
        assert read_all(rig, None, id) == whole[index + 1 :]
    with pytest.raises(ForeignCursorError):
        read_all(rig, None, "1-0-0-0-0")


def test_another_user_sees_no_notes(in_process):
    rig = in_process()
    rig.cancel(rig.submit(dependencies=["begin-time:4000000000"]))

    def exception(caller):
        return next(e["context"] for _, e in read_all(rig, caller) if e["name"] == "exception")

    assert exception(Caller(User("stranger", 4321), Role.USER)) == {"type": "cancel", "severity": 0}
    assert exception(None).keys() > {"type", "severity"}


def test_the_last_event_has_the_exit_code_and_only_for_its_owner_the_warnings(in_process):
    rig = in_process()
    end(rig, submit(rig, ADA, {"shell_options": {"signal": {"timeleft": 60}}}), exit_code=3)

    (_, own), (_, others) = (read_all(rig, caller)[-1] for caller in (ADA, BOB))

    assert (own["name"], own["result"], own["exit_code"]) == ("clean", "FAILED", 3)
    assert own.pop("warnings")
    assert own == others


def test_a_silent_stream_is_kept_alive_and_a_drain_sends_a_notice(in_process):
    rig = in_process()
    services = rig.runtime.services
    task, heard = listen(rig, since="now", follow=True)

    rig.time.advance(2.5 * limits.KEEP_ALIVE_SECONDS)
    assert [(bool(id), event) for id, event in heard] == [(True, None), *[(False, None)] * 2]

    (name,) = (node["name"] for node in rig.run(services.nodes.resources(None, None))["nodes"])
    rig.run(services.nodes.drain(services.access.owner, name, None))
    rig.time.advance(1)
    assert heard[3][1]["name"] == "nodes"
    task.cancel()
