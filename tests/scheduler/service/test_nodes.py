"""The use cases about nodes, with no HTTP."""

import asyncio
from functools import partial

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import NodeError
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import nodes as node_service
from skerry.scheduler.service.errors import ForbiddenError, NotFoundError
from skerry.scheduler.service.permissions import Caller


@pytest.fixture
def rig(in_process):
    return in_process(nodes=2)


def test_a_node_shows_its_holders_and_a_drain_takes_only_what_is_idle(rig):
    nodes, admin = rig.runtime.services.nodes, rig.runtime.services.access.owner
    job = rig.submit(cores=2, gpus=1)

    drained = rig.run(nodes.drain(admin, "node0", "a bad fan"))

    assert (drained["state"], drained["reason"]) == ("drained", "a bad fan")
    assert [gpu["state"] for gpu in drained["gpus"]] == ["allocated", *["drained"] * 3]
    (holder,) = nodes.node(admin, "node0", None)["holders"]
    assert (holder["id"], holder["gpus"]) == (jobid.encode(job), [{"id": 0}])
    assert rig.run(nodes.resources(None, None))["totals"]["gpus"] == {
        "total": 8,
        "free": 4,
        "excluded": 0,
    }
    assert rig.run(nodes.undrain(admin, "node0"))["cores"]["free"] == 38


@pytest.mark.parametrize("verb", ["undrain", "rescan", "remove"])
def test_only_an_admin_changes_a_node_and_only_one_that_exists(rig, verb):
    change, admin = getattr(rig.runtime.services.nodes, verb), rig.runtime.services.access.owner

    with pytest.raises(ForbiddenError, match=f"only an admin may {verb} a node"):
        rig.run(change(Caller(User("ada", 1000), Role.USER), "node0"))
    with pytest.raises(NotFoundError, match="there is no node 'node9'"):
        rig.run(change(admin, "node9"))


def test_the_daemons_own_node_cannot_be_removed(rig):
    with pytest.raises(NodeError, match="own node"):
        rig.run(rig.runtime.services.nodes.remove(rig.runtime.services.access.owner, "node0"))


def test_a_listing_is_of_the_moment_at_which_it_began(in_process, monkeypatch):
    monkeypatch.setattr(node_service, "TimeSlice", partial(TimeSlice, 0))
    rig = in_process(nodes=30)
    nodes, admin = rig.runtime.services.nodes, rig.runtime.services.access.owner
    before = rig.run(nodes.resources(None, None))

    async def list_while_one_is_drained():
        listing = asyncio.ensure_future(nodes.resources(None, None))
        await asyncio.sleep(0)
        await nodes.drain(admin, "node29", "a bad fan")
        assert not listing.done()
        return await listing

    assert rig.run(list_while_one_is_drained()) == before
