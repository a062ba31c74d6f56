"""Ways to reach a daemon as someone other than its owner, or below HTTP."""

import json
import os
import socket
import subprocess
import sys

from tests import needs

# Accounts that every Linux system has.
ADA, BOB = "daemon", "nobody"

# The interpreter may lie where other users cannot read, so all is loaded before the change.
_AS_USER = """
import os, pwd, sys, encodings.idna, shutil, locale
from skerry.api.cli import build_parser, main
build_parser(sys.argv[2:3])
user = pwd.getpwnam(sys.argv[1])
os.setgroups([]), os.setgid(user.pw_gid), os.setuid(user.pw_uid)
sys.exit(main(sys.argv[2:]))
"""


def bearer(daemon, user, role="user", **more):
    made = daemon.http.post("/v1/tokens", json={"user": user, "role": role, **more})
    assert made.status_code == 201, made.text
    return {"Authorization": f"Bearer {made.json()['token']}"}


def cli_as(daemon, user, *args):
    """With no URL and no token, so that it must find the daemon's shared socket."""
    command = [sys.executable, "-c", _AS_USER, user, *args]
    private = daemon.runtime / f"of-{user}"
    private.mkdir(exist_ok=True)
    private.chmod(0o777)
    env = daemon.env | {"XDG_RUNTIME_DIR": str(private)}
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=False)


def over_socket(daemon, path, *options, uid=None):
    """The status and body of a request on the Unix socket, from a process with this uid."""
    where = (daemon.runtime / "skerry" / "skerry.sock").resolve()
    curl = [
        needs.program("curl"),
        "-qs",
        "--noproxy",
        "*",
        "-w%{http_code}",
        "--unix-socket",
        where,
    ]
    said = subprocess.check_output([*curl, *options, f"http://skerry{path}"], user=uid, text=True)
    return int(said[-3:]), json.loads(said[:-3])


def not_as_root():
    """A prefix for a command. It keeps our right to read the interpreter, wherever that lies."""
    if os.geteuid() != 0:
        return []
    return [needs.program("unshare"), "--map-user=1", "--map-group=1"]


def connect(daemon, sent=b""):
    peer = socket.create_connection(("127.0.0.1", daemon.port), timeout=30)
    peer.sendall(sent)
    return peer


def head(daemon, request, *headers):
    lines = [f"{request} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {daemon.token}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode()


def until_closed(peer):
    received = bytearray()
    with peer:
        try:
            while chunk := peer.recv(1 << 16):
                received += chunk
        except ConnectionResetError:
            pass
    return bytes(received)
