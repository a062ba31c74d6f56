"""An agent's end of the protocol, by hand."""

from contextlib import contextmanager

import orjson
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.link import encode, read_frame
from skerry.scheduler.fleet.transport import join_keys
from tests.scheduler.fleet.rig import SECRET, agents_address

INVENTORY = {"cpus": "0-3"}


def introduction(name, inventory=INVENTORY, leaves=False, **changes):
    about = {"rehearsal": True, "is_transient": leaves, "boot": "", "enforcement": {}}
    who = {"name": name, "identity": name, "served": None, "is_root": True}
    who |= dict.fromkeys(("address", "hub_address"), "127.0.0.1")
    return who | {"hardware": about | {"inventory": inventory}} | changes


class Impostor:
    """It holds the secret, and says whatever a test likes."""

    def __init__(self, socket):
        self.socket = socket
        self._heard = []

    def say(self, message, payload=b""):
        self.socket.send(bytes(encode([message])) + b"\n" + payload)

    def hello(self, name, version=protocol.VERSION, **changes):
        self.say(protocol.Hello(version, encode(introduction(name, **changes))))

    def join(self, name, **changes):
        self.hello(name, **changes)
        welcome = self.next(protocol.Welcome)
        self.say(protocol.Ready())
        return welcome.daemon

    def next(self, kind):
        while not self._heard or not isinstance(message := self._heard.pop(0)[0], kind):
            self._heard = self._heard or read_frame(self.socket.recv(), protocol.FROM_HUB)
        return message


def launch_in(message):
    return orjson.loads(bytes(message.launch))


@contextmanager
def impostor(daemon, pair=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.linger, connection.rcvtimeo, connection.reconnect_ivl = 0, 30_000, -1
        hub, agent = join_keys(SECRET)
        connection.curve_serverkey = z85.encode(hub.public)
        connection.curve_publickey, connection.curve_secretkey = pair or map(z85.encode, agent)
        events = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
        with connection.get_monitor_socket(events) as monitor:
            connection.connect(f"tcp://{agents_address(daemon)}")
            assert monitor.poll(30_000)
            event = recv_monitor_message(monitor)["event"]
            connection.disable_monitor()
        yield Impostor(connection) if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else None
