"""Container runtimes for tests: a real Podman with a store of its own, and a stand-in engine."""

import json
import shutil
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from tests import needs

IMAGE = "localhost/busybox"
IMAGE_PATH = "/bin:/from/the/image"

_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "{0}/runtime/runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{0}/tmp"
[network]
network_config_dir = "{0}/networks"
"""
_STORAGE_CONF = '[storage]\ndriver = "vfs"\ngraphroot = "{0}/graph"\nrunroot = "{0}/run"\n'
_STORAGE_CONF += 'rootless_storage_path = "{0}/graph"\n'
# As runc and crun do by themselves in recent releases.
_RUNC = '#!/bin/sh\nexec taskset -c 0-1023 {0} "$@"\n'
# It asks no registry, and a relative parent keeps each container's cgroups below the test's own.
_PODMAN = """#!/bin/bash
export CONTAINERS_CONF={0}/containers.conf CONTAINERS_STORAGE_CONF={0}/storage.conf
[ $UID = 0 ] || export HOME={0} XDG_RUNTIME_DIR={0}
[ $UID = 0 ] || [ -e /dev/mqueue ] || set -- "${{@/#--ipc=host/--ipc=private}}"
while [[ $1 = --* ]]; do first+=("$1"); shift; done
[ "$1 $UID" = "run 0" ] && set -- run --cgroups=no-conmon --cgroup-parent=. "${{@:2}}"
[ "$1" = run ] && set -- run --pull=never "${{@:2}}"
exec {1} "${{first[@]}}" "$@"
"""


def busybox_tree(directory):
    busybox = needs.program("busybox")
    (directory / "bin").mkdir(parents=True)
    shutil.copy(busybox, directory / "bin")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (directory / "bin" / name).symlink_to("busybox")
    return directory


def private_podman(directory, uid=0):
    """A `podman` for that user, which has the one image."""
    needs.root()
    (directory / "runtime").mkdir()
    (directory / "runtime/runc").touch(0o755)
    (directory / "runtime/runc").write_text(_RUNC.format(needs.program("runc")))
    needs.program("catatonit")
    (directory / "containers.conf").write_text(_CONTAINERS_CONF.format(directory))
    (directory / "storage.conf").write_text(_STORAGE_CONF.format(directory))
    podman = directory / "podman"
    podman.write_text(_PODMAN.format(directory, needs.program("podman")))
    podman.chmod(0o755)
    archive = shutil.make_archive(directory / "image", "tar", busybox_tree(directory / "tree"))
    changes = ['ENTRYPOINT ["/bin/false"]', f"ENV PATH={IMAGE_PATH}", "USER 12345"]
    command = [podman, "import", *(f"--change={each}" for each in changes), archive, IMAGE]
    if uid:
        subprocess.run(["chown", "-R", f"{uid}:{uid}", directory], check=True)
    done = subprocess.run(command, capture_output=True, user=uid, group=uid, cwd=directory)
    assert done.returncode == 0, done.stderr
    return podman


@contextmanager
def docker_engine(path):
    """Records what Docker's client asks of its engine, and refuses it all."""
    requests = []

    class Engine(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.command, self.path, body and json.loads(body)))
            self.send_response_only(200 if self.path.endswith("/_ping") else 500)
            self.send_header("Api-Version", "1.44")
            self.end_headers()

        do_HEAD = do_GET = do_POST = do_DELETE = answer  # noqa: N815

    with socketserver.UnixStreamServer(str(path), Engine) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield requests
        finally:
            server.shutdown()
