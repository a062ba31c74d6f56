"""A machine's inventory: this machine's, or a recorded one's."""

import json
import os
from collections.abc import Collection
from dataclasses import replace

from skerry.scheduler.discovery import causes, cores, gpus, hwloc
from skerry.scheduler.discovery.cores import Limits
from skerry.scheduler.discovery.hardware import Hardware, PhysicalCore
from skerry.scheduler.discovery.inventory import Inventory
from skerry.scheduler.discovery.listing import inventory_from


def discover(*, reserve_cpus: Collection[int] = (), use_isolated: bool = False) -> Inventory:
    cpus = sorted(os.sched_getaffinity(0))
    hardware = Hardware(tuple(PhysicalCore(frozenset([cpu]), 0) for cpu in cpus))
    return cores.usable(hardware, Limits(frozenset(reserve_cpus), use_isolated))


def read_topology(
    data: bytes, *, reserve_cpus: Collection[int] = (), use_isolated: bool = False
) -> Inventory:
    if not data.lstrip().startswith(b"<"):
        return inventory_from(json.loads(data)["nodes"][0])
    hardware = hwloc.read(data)
    base = cores.usable(hardware, Limits(frozenset(reserve_cpus), use_isolated))
    excluded = base.excluded + gpus.excluded(hardware, causes.RECORDING_ADVICE)
    return replace(base, gpus=gpus.usable(hardware, base.cores), excluded=excluded)
