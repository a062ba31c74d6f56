"""The limits that cgroups, v1 or v2, put on this process. An ancestor's limit applies too."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from skerry.scheduler.discovery.host import Host, id_list, number, text

_NO_MEMORY_LIMIT = 1 << 62  # v1 writes "unlimited" as a number just below 2**63
_UNIFIED = ""  # the controller list of the v2 hierarchy
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)


def cpuset(host: Host, kind: str) -> frozenset[int]:
    """Return the allowed "cpus" or "mems", or none if they are unknown."""
    names = (f"cpuset.{kind}.effective", f"cpuset.effective_{kind}", f"cpuset.{kind}")
    sets = (id_list(group / name) for group in _groups(host, "cpuset") for name in names)
    return next(filter(None, sets), frozenset())


def cpu_quota(host: Host) -> float | None:
    return min(filter(None, map(_quota, _groups(host, "cpu"))), default=None)


def memory_limit(host: Host) -> int | None:
    return min(memory_limits(host).values(), default=None)


def memory_limits(host: Host) -> dict[Path, int]:
    """Return each memory limit on this process, by the file that sets it."""
    names = ("memory.max", "memory.limit_in_bytes")
    files = (group / name for group in _groups(host, "memory") for name in names)
    return {file: size for file in files if 0 < (size := number(file) or 0) < _NO_MEMORY_LIMIT}


def _quota(group: Path) -> float | None:
    v1 = f"{text(group / 'cpu.cfs_quota_us')} {text(group / 'cpu.cfs_period_us')}"
    match = re.fullmatch(r"(\d+) ([1-9]\d*)", text(group / "cpu.max") or v1)
    return int(match[1]) / int(match[2]) if match else None


def _groups(host: Host, controller: str) -> Iterator[Path]:
    """Yield our cgroup's directory, and then its ancestors'."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", text(host.path("/proc/self/cgroup")), re.MULTILINE)
    memberships = {name: path for names, path in lines for name in names.split(",")}
    hierarchy = controller if controller in memberships else _UNIFIED
    own = PurePosixPath(memberships.get(hierarchy, "/"))
    top, mount_point = _mount(host, hierarchy)
    # A container often has its own cgroup mounted as the top, under whatever name.
    inside = own.is_relative_to(top) and ".." not in own.parts
    below = own.relative_to(top) if inside else PurePosixPath()
    for relative in (below, *below.parents):
        yield host.path(mount_point) / relative


def _mount(host: Host, hierarchy: str) -> tuple[str, str]:
    """Return the cgroup at the top of the hierarchy's mount, and the mount point."""
    mounts = _MOUNT.findall(text(host.path("/proc/self/mountinfo")))
    for top, mount_point, kind, options in reversed(mounts):  # a mount hides the ones before it
        if hierarchy in ([_UNIFIED] if kind == "cgroup2" else options.split(",")):
            return _unescape(top), _unescape(mount_point)
    return "/", f"/sys/fs/cgroup/{hierarchy}"


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
