"""A FUSE mount in which every name is one file, and which is slow or refuses as NFS can."""

import errno
import os
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from tests import needs

LOOKUP, FORGET, GETATTR, SETATTR, OPEN, WRITE, RELEASE, FLUSH, INIT = 1, 2, 3, 4, 14, 16, 18, 25, 26
READ, INTERRUPT, BATCH_FORGET = 15, 36, 42
HEADER = struct.Struct("<IIQQ16x")  # length, operation, request, inode
ROOT, FILE = 1, 2


class FileServer:
    def __init__(self, device):
        self.data = b""
        self.error_at_close = 0
        self.is_up = threading.Event()
        self.is_up.set()
        self._device = device

    def serve(self):
        with suppress(OSError):  # It has been unmounted.
            while request := os.read(self._device, 1 << 18):
                _, operation, number, inode = HEADER.unpack_from(request)
                if operation not in (FORGET, BATCH_FORGET, INTERRUPT):
                    self.is_up.wait()
                    error, body = self._answer(operation, inode, request[HEADER.size :])
                    reply = struct.pack("<IiQ", 16 + len(body), -error, number) + body
                    with suppress(FileNotFoundError):  # Its caller has been killed.
                        os.write(self._device, reply)
        os.close(self._device)

    def _answer(self, operation, inode, body):
        if operation == WRITE:
            self.data += body[40:]
            return 0, struct.pack("<I4x", len(body) - 40)
        if operation == READ:
            offset, size = struct.unpack_from("<8xQI", body)
            return 0, self.data[offset : offset + size]
        if operation == FLUSH:
            return self.error_at_close if self.data else 0, b""
        answers = {
            INIT: struct.pack("<IIII4xI40x", 7, 26, 0, 0, 1 << 16),
            LOOKUP: struct.pack("<Q32x", FILE) + self._attributes(FILE),
            **dict.fromkeys((GETATTR, SETATTR), bytes(16) + self._attributes(inode)),
            OPEN: bytes(16),
            RELEASE: b"",
        }
        return (0, answers[operation]) if operation in answers else (errno.ENOSYS, b"")

    def _attributes(self, inode):
        mode = 0o040777 if inode == ROOT else 0o100666
        return struct.pack("<QQ44xII20x", inode, len(self.data), mode, 1)


@contextmanager
def file_server(directory):
    needs.root()
    directory.mkdir()
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
        mount = ["mount", "--internal-only", "-t", "fuse", "-o", options, "server", directory]
        subprocess.run(mount, pass_fds=[device], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the right to mount with FUSE")
    server = FileServer(device)
    threading.Thread(target=server.serve, daemon=True).start()
    try:
        yield server
    finally:
        server.is_up.set()
        subprocess.run(["umount", "--force", "--lazy", directory], check=True)
