"""Any rank but 0: it offers what it was granted, and is an agent until it is told to leave."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import fields, replace
from typing import assert_never

from skerry.api.agent import join
from skerry.api.start import peers
from skerry.api.start.launchers import ENDING_SIGNALS, OTHER_SIGNALS, Request, not_ignored
from skerry.api.start.offer import Offer
from skerry.api.start.peers import FollowerChannel, open_rendezvous
from skerry.api.start.reaper import Reaper
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.node.options import AgentOptions, NodeOptions


async def follow(request: Request, reaper: Reaper) -> int:
    """Do a follower's work, and return its exit code."""
    world = request.world
    with closing(FollowerChannel()) as leader:
        with closing(open_rendezvous(request)) as rendezvous:
            rendezvous.post(leader.card)
            address = await leader.dial(world, rendezvous, request.join_timeout)
        leader.send(peers.Hello(socket.gethostname()))
        loop = asyncio.get_running_loop()
        for number in not_ignored(ENDING_SIGNALS):
            loop.add_signal_handler(number, leader.send, peers.Ending(number))
        for number in not_ignored(OTHER_SIGNALS):
            loop.add_signal_handler(number, lambda: None)
        was_dismissed = await _serve(request, reaper, leader, address)
        reaper.close()
        leader.send(peers.Left())
    if not was_dismissed:
        raise SkerryError(f"rank 0 is gone, so rank {world.rank} has ended its jobs")
    # Launchers combine their ranks' exit codes, and only the command's should count.
    return 0


async def _serve(request: Request, reaper: Reaper, leader: FollowerChannel, address: str) -> bool:
    """Do as the leader says. Returns whether the leader said to leave, rather than vanished."""

    async def be_agent(name: str, port: int, secret: str) -> None:
        shared = {each.name: getattr(offer.settings, each.name) for each in fields(NodeOptions)}
        shared["name"] = name
        with _reporting_errors(leader):
            state, runtime = reaper.make_state_dir(), reaper.make_runtime_dir()
            reaper.note("shepherds", state)
            options = AgentOptions(**shared, join=[(address, port)], state=state)
            path = runtime / "skerry.sock"
            await join(options, secret, inventory=offer.inventory, socket=path, runtime=runtime)

    with _reporting_errors(leader):
        offer = Offer(request, replace(request.settings, name=None, head=False, cluster_tables={}))
        leader.send(peers.Offered(describe(offer.inventory)))
    agent = None
    try:
        async for message in leader.messages():
            match message:
                case peers.Narrow(portion):
                    with _reporting_errors(leader):
                        offer.narrow_to(portion)
                        leader.send(peers.Offered(describe(offer.inventory)))
                case peers.Join(name, port, secret):
                    agent = asyncio.create_task(be_agent(name, port, secret))
                case peers.Leave():
                    return True
                case _:
                    assert_never(message)
    finally:
        if agent:
            agent.cancel()
            with suppress(asyncio.CancelledError):
                await agent
    return False


@contextmanager
def _reporting_errors(leader: FollowerChannel) -> Iterator[None]:
    try:
        yield
    except (SkerryError, OSError) as error:
        leader.send(peers.Failed(str(error)))
