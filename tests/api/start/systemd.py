"""A real systemd as the first process of a container on a test host, with only our units."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from skerry.scheduler.node.shepherd import hierarchies
from tests import needs
from tests.daemon import EXAMPLES, eventually

_SYSTEMD = Path("/lib/systemd/systemd")

# It gets no way to change the machine: its own /etc, /run, /var and /dev, and a cgroup below ours.
_BOOT = f"""set -e
cd "$1"
mount -t tmpfs tmpfs layers
mkdir layers/upper layers/work layers/dev
mount -t overlay -o lowerdir=etc:/etc,upperdir=layers/upper,workdir=layers/work overlay /etc
for name in null zero random urandom; do cp -a /dev/$name layers/dev; done
mount --bind layers/dev /dev
for directory in /run /var; do mount -t tmpfs -o mode=0755 tmpfs $directory; done
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /sys
umount --recursive /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
exec env -i container=test SYSTEMD_UNIT_PATH="$1/units" SYSTEMD_GENERATOR_PATH=/dev/null \\
    setpriv --bounding-set=-sys_boot,-sys_time,-sys_module \\
    {_SYSTEMD} --unit=basic.target --log-target=null --show-status=no
"""
_CONTAIN = (
    'echo $$ > "$0/cgroup.procs"; '
    'exec unshare --cgroup --ipc --pid --fork --kill-child --mount-proc "$@"'
)


class Systemd:
    def __init__(self, network, host, home, etc):
        """`etc` has the contents of files below /etc, by name."""
        needs.program("systemctl")
        own = hierarchies.own_cgroups().get(hierarchies.UNIFIED)
        if not own or not os.access(own, os.W_OK) or not _SYSTEMD.exists():
            pytest.skip("needs systemd, and a cgroup v2 to write to")
        self.log = home / "log"
        self._furnish(home, {"hostname": host.name, **etc})
        cgroup = own / f"skerry-test-{os.urandom(4).hex()}"
        cgroup.mkdir()
        network.cleanup.callback(eventually, lambda: hierarchies.remove_tree(str(cgroup)))
        boot = ["sh", "-c", _CONTAIN, cgroup, "sh", "-c", _BOOT, "sh", home]
        container = subprocess.Popen([*host.prefix, *boot], stdin=subprocess.DEVNULL)
        network.cleanup.callback(container.wait)
        network.cleanup.callback(container.kill)
        children = Path(f"/proc/{container.pid}/task/{container.pid}/children")

        def first_process():
            assert container.poll() is None, "systemd did not start"
            pid = children.read_text().strip()
            return pid and Path(f"/proc/{pid}/root/run/systemd/private").exists() and pid

        self._prefix = ["nsenter", "--all", "--target", eventually(first_process)]

    def run(self, *command, check=True):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SKERRY_", "XDG_"))}
        done = subprocess.run(
            [*self._prefix, *command], env=inherited, capture_output=True, text=True, check=False
        )
        assert not (check and done.returncode), (done, self.log.read_text())
        return done.stdout

    def _furnish(self, home, etc):
        (home / "layers").mkdir()
        shutil.copytree(EXAMPLES / "systemd", home / "units")
        self.log.touch()
        files = {f"etc/{name}": text for name, text in etc.items()}
        for target in "basic", "sysinit", "shutdown":
            files[f"units/{target}.target"] = "[Unit]\nDefaultDependencies=no\n"
        files["units/service.d/test.conf"] = (
            f"[Service]\nEnvironment=PATH={Path(sys.executable).parent}:/usr/bin:/bin\n"
            f"StandardOutput=append:{self.log}\n"
        )
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).touch(0o600)
            (home / name).write_text(text)
