"""Tries each bound with a runner of its own, and prints as JSON what came of it.

usage: python -m tests.scheduler.node.trial DIRECTORY   The directory has been through `make_gpus`.
"""

import json
import os
import stat
import sys
import tempfile
from pathlib import Path

from skerry.scheduler.model.inventory import Inventory
from tests.scheduler.node.rig import HERE, Rig, grant, job, nvidia

MAJOR, CAPABILITY_MAJOR = 60, 61  # set aside for experiments, so no driver answers
# CUDA's order is not that of the device files.
GPUS = Inventory(HERE.cores, tuple(nvidia(n, minor=minor) for n, minor in enumerate((2, 0, 3, 1))))
WIDEN = "taskset -c 0-1023 sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status"
# That error comes from past the cgroup's check.
_OPEN_EACH = "for f in *; do cat $f 2>&1 | grep -q 'No such device' && echo $f; done"


def make_device(path, major, minor):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mknod(path, stat.S_IFCHR | 0o444, os.makedev(major, minor))


def make_gpus(root):
    for minor in range(5):  # one more than the daemon was given
        make_device(root / f"dev/nvidia{minor}", MAJOR, minor)
    make_device(root / "dev/nvidiactl", MAJOR, 255)


def opening_devices(directory, held, on=GPUS, **fields):
    """Prints the device files that it may open."""
    return job(_OPEN_EACH, cwd=str(directory), grants=[held], on=on, **fields)


def filling(mebibytes):
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 status=none"


def main(root):
    tempfile.tempdir = tempfile.mkdtemp(dir=root)
    rig = Rig(Path(tempfile.tempdir))
    try:
        rig.open(pinned=True, containment="auto", inventory=GPUS, device_root=root)
        held = grant((1, 0b0100))
        hungry = rig.run(job(filling(100), grants=[grant(1, memory=40 << 20)]))
        seen = {
            "enforcement": rig.runner.enforcement(),
            "cpus": rig.run(job(WIDEN)).stdout.strip(),
            "memory": hungry.failure and hungry.failure.type,
            "devices": rig.run(opening_devices(root / "dev", held)).stdout.split(),
            "index": rig.run(job("printf $CUDA_VISIBLE_DEVICES", grants=[held], on=GPUS)).stdout,
        }
    finally:
        rig.dispose()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
