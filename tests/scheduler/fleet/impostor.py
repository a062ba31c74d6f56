"""An agent's end of the protocol, by hand."""

from contextlib import contextmanager

import orjson
import zmq
from zmq.utils.monitor import recv_monitor_message

from skerry.scheduler.fleet import keys, protocol
from tests.scheduler.fleet.rig import SECRET, agents_address

INVENTORY = {"cpus": "0-3"}


class Impostor:
    """It holds the secret, and says whatever a test likes."""

    def __init__(self, socket):
        self.socket = socket
        self._heard = []

    def say(self, *message, data=b""):
        self.socket.send(orjson.dumps([message]) + b"\n" + data)

    def hello(self, name, version=protocol.VERSION, inventory=INVENTORY, leaves=False, **changes):
        about = {"rehearsal": True, "is_transient": leaves, "boot": "", "enforcement": {}}
        hello = {"name": name, "identity": name, "served": None, "is_root": True}
        hello |= dict.fromkeys(("address", "hub_address"), "127.0.0.1")
        self.say("hello", version, hello | {"hardware": about | {"inventory": inventory}} | changes)

    def join(self, name, **changes):
        self.hello(name, **changes)
        _, served, *_ = self.next("welcome")
        self.say("ready")
        return served

    def next(self, kind):
        while not self._heard or (message := self._heard.pop(0))[0] != kind:
            self._heard = self._heard or protocol.decode(self.socket.recv())[0]
        return message


@contextmanager
def impostor(daemon, pair=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.linger, connection.rcvtimeo, connection.reconnect_ivl = 0, 30_000, -1
        connection.curve_serverkey = keys.derive(SECRET).hub.public
        connection.curve_publickey, connection.curve_secretkey = pair or keys.derive(SECRET).agent
        events = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
        with connection.get_monitor_socket(events) as monitor:
            connection.connect(f"tcp://{agents_address(daemon)}")
            assert monitor.poll(30_000)
            event = recv_monitor_message(monitor)["event"]
            connection.disable_monitor()
        yield Impostor(connection) if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else None
