"""Any rank but the first: it offers what it was granted, and is an agent until told to leave."""

import asyncio
import socket
from contextlib import closing, suppress
from dataclasses import fields, replace
from typing import assert_never

from skerry.api.agent import join
from skerry.api.start import peers, reaper
from skerry.api.start.launchers import ENDING_SIGNALS, OTHER_SIGNALS, Request, heeded
from skerry.api.start.offer import Offer, Share
from skerry.api.start.peers import FollowerChannel
from skerry.api.start.reaper import Janitor
from skerry.api.start.rendezvous import open_board
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.node.options import AgentOptions, NodeOptions


async def follow(request: Request, janitor: Janitor) -> int:
    place = request.place
    with closing(FollowerChannel()) as leader:
        with closing(open_board(place, request.rendezvous, request.join_timeout)) as board:
            board.post(leader.card)
            address = await leader.dial(place, board, request.join_timeout)
        leader.send(peers.Hello(socket.gethostname()))
        loop = asyncio.get_running_loop()
        for number in heeded(ENDING_SIGNALS):
            loop.add_signal_handler(number, leader.send, peers.Ending(number))
        for number in heeded(OTHER_SIGNALS):
            loop.add_signal_handler(number, lambda: None)
        was_dismissed = await _Other(request, janitor, leader, address).run()
        janitor.finish()
        leader.send(peers.Left())
    if not was_dismissed:
        raise SkerryError(f"rank 0 is gone, so rank {place.rank} has ended its jobs")
    # Launchers combine their ranks' exit codes, and only the command's should count.
    return 0


class _Other:
    def __init__(
        self, request: Request, janitor: Janitor, leader: FollowerChannel, address: str
    ) -> None:
        self._request, self._janitor, self._leader, self._address = (
            request,
            janitor,
            leader,
            address,
        )
        self._offer: Offer
        self._agent: asyncio.Task[None] | None = None

    async def run(self) -> bool:
        """Whether the first rank said to leave, rather than vanished."""
        self._make_offer(None)
        try:
            async for message in self._leader.messages():
                match message:
                    case peers.Narrow(share):
                        self._make_offer(share)
                    case peers.Join(name, port, secret):
                        self._agent = asyncio.create_task(self._be_agent(name, port, secret))
                    case peers.Leave():
                        return True
                    case _:
                        assert_never(message)
        finally:
            if self._agent:
                self._agent.cancel()
                with suppress(asyncio.CancelledError):
                    await self._agent
        return False

    def _make_offer(self, share: Share | None) -> None:
        try:
            if share:
                self._offer.narrow_to(share)
            else:
                plain = replace(self._request.settings, name=None, head=False, cluster_tables={})
                self._offer = Offer(self._request, plain)
        except (SkerryError, OSError) as error:
            self._leader.send(peers.Failed(str(error)))
        else:
            self._leader.send(peers.Offered(describe(self._offer.inventory)))

    async def _be_agent(self, name: str, port: int, secret: str) -> None:
        offer = self._offer
        shared = {each.name: getattr(offer.settings, each.name) for each in fields(NodeOptions)}
        shared["name"] = name
        try:
            state, runtime = reaper.state_dir(self._janitor), reaper.runtime_dir(self._janitor)
            self._janitor.note("shepherds", state)
            options = AgentOptions(**shared, join=[(self._address, port)], state=state)
            tasks_socket = runtime / "skerry.sock"
            await join(
                options, secret, inventory=offer.inventory, socket=tasks_socket, runtime=runtime
            )
        except (SkerryError, OSError) as error:
            self._leader.send(peers.Failed(str(error)))
