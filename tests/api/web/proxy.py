"""A reverse proxy that serves a daemon under a path, and passes on nothing from outside it."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

PREFIX = "/hpc/skerry"
_REQUEST = re.compile(rb"(GET|POST) " + PREFIX.encode() + rb"/")


@contextmanager
def proxy_to(port):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
                replies = threading.Thread(target=_pump, args=(upstream, self.request, bytes))
                replies.start()
                _pump(self.request, upstream, _without_prefix)
                replies.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}{PREFIX}/"
        finally:
            server.shutdown()


def _without_prefix(data):
    if not data.startswith((b"GET /", b"POST /")):
        return data
    if not _REQUEST.match(data):
        raise ConnectionError("outside the prefix")
    return _REQUEST.sub(rb"\1 /", data, count=1)


def _pump(source, sink, change):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(change(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
