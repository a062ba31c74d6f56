"""Machines that we lack: as trees of /sys, /proc and /dev, and as hwloc XML."""

import os
from xml.etree import ElementTree

from skerry.jobspec.idset import encode, to_mask
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.machine import discover

GIB = 1 << 30
CPUS = "sys/devices/system/cpu"


def _words(ids):
    mask = to_mask(ids)
    return [
        f"{mask >> shift & 0xFFFFFFFF:08x}"
        for shift in range(max(ids, default=0) // 32 * 32, -1, -32)
    ]


def plain(cores):
    """One socket of one-thread cores."""
    return [[(cpu,) for cpu in range(cores)]]


class FakeMachine:
    """`sockets` lists each socket's cores, and each core's CPUs. A socket is a NUMA node."""

    def __init__(self, root, sockets, memory=8 * GIB):
        self.root = root
        self.cpus = {cpu for cores in sockets for core in cores for cpu in core}
        self.programs = root / "bin"  # its PATH
        self.programs.mkdir(parents=True)
        self.write(f"{CPUS}/online", encode(self.cpus))
        self.write(f"{CPUS}/present", encode(self.cpus))
        self.write(f"{CPUS}/possible", "0-511")
        self.write("proc/meminfo", f"MemTotal: {memory * len(sockets) // 1024} kB")
        self.write("proc/cpuinfo", "")
        for socket, cores in enumerate(sockets):
            package = [cpu for core in cores for cpu in core]
            self.memory_node(socket, package, memory)
            for core_id, core in enumerate(cores):
                for cpu in core:
                    topology = f"{CPUS}/cpu{cpu}/topology"
                    self.write(f"{topology}/physical_package_id", socket)
                    self.write(f"{topology}/core_id", core_id)
                    self.write(f"{topology}/thread_siblings", ",".join(_words(core)))
                    self.write(f"{topology}/core_siblings", ",".join(_words(package)))

    def write(self, name, value):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
        return path

    def memory_node(self, number, cpus, size):
        node = f"sys/devices/system/node/node{number}"
        self.write(f"{node}/cpumap", ",".join(_words(cpus)))
        self.write(f"{node}/meminfo", f"\nNode {number} MemTotal: {size // 1024} kB")

    def card(self, bus_id, near=(), ids=(0x030200, 0x10DE, 0x2330)):
        device = f"sys/devices/pci{bus_id[:7]}/{bus_id}"
        for name, value in zip(("class", "vendor", "device"), ids, strict=True):
            self.write(f"{device}/{name}", hex(value))
        self.write(f"{device}/local_cpus", ",".join(_words(near)))
        link = self.root / "sys/bus/pci/devices" / bus_id
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(self.root / device, link.parent))

    def device_files(self, gpus):
        for name in ("ctl", "-uvm", *range(gpus)):
            self.write(f"dev/nvidia{name}", "")

    def cgroup(self, version, files):
        """Puts us in the cgroup /pod/app. `files` are named from it, as in `../cpu.max`."""
        controllers = {1: ["cpuset", "cpu,cpuacct", "memory"], 2: [""]}[version]
        self.write("proc/self/cgroup", "\n".join(f"1:{each}:/pod/app" for each in controllers))
        kind = {1: "cgroup", 2: "cgroup2"}[version]
        mounts = (
            f"30 20 0:30 / /sys/fs/cgroup/{each} rw shared:9 - {kind} none rw,{each}"
            for each in controllers
        )
        self.write("proc/self/mountinfo", "\n".join(mounts))
        for name, value in files.items():
            wanted = name.removeprefix("../").partition(".")[0]
            mount = next((each for each in controllers if wanted in each.split(",")), "")
            (self.root / f"sys/fs/cgroup/{mount}/pod/app").mkdir(parents=True, exist_ok=True)
            self.write(f"sys/fs/cgroup/{mount}/pod/app/{name}", value)

    def program(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\nPATH={os.defpath}\n{script}").chmod(0o755)

    def discover(self, environ=(), affinity=None, **options):
        environ = {"PATH": str(self.programs), **dict(environ)}
        return discover(host=Host(self.root, environ, frozenset(affinity or self.cpus)), **options)


def hwloc_xml(sockets, cards=(), memory=8 * GIB):
    """`cards` holds (bus id, "CLASS [VENDOR:DEVICE]", names of its OS devices)."""

    def add(parent, kind, cpus=None, **attributes):
        if cpus is not None:
            cpuset = ",".join(f"0x{word}" for word in _words(cpus))
            attributes |= {"cpuset": cpuset, "complete_cpuset": cpuset}
        texts = {name: str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(parent, "object", type=kind, **texts)

    topology = ElementTree.Element("topology", version="2.0")
    machine = add(topology, "Machine", [cpu for each in sockets for core in each for cpu in core])
    for socket, cores in enumerate(sockets):
        cpus = [cpu for core in cores for cpu in core]
        package = add(machine, "Package", cpus, os_index=socket)
        add(package, "NUMANode", cpus, os_index=socket, local_memory=memory)
        for threads in cores:
            core = add(package, "Core", threads)
            for cpu in threads:
                add(core, "PU", [cpu], os_index=cpu)
    for bus_id, pci_type, names in cards:
        card = add(machine, "PCIDev", pci_busid=bus_id, pci_type=pci_type)
        for name in names:
            add(card, "OSDev", name=name)
    return ElementTree.tostring(topology)
