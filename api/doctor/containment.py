"""What cgroups would let this user enforce, judged from permissions: none is made."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from skerry.api.doctor.finding import Finding, Status
from skerry.scheduler.node.shepherd.hierarchies import UNIFIED

_KINDS = {"cpus": "cpuset", "memory": "memory", "gpus": "devices"}
_OTHERWISE = {
    "cpus": "tasks are pinned, but can widen their affinity",
    "memory": "a job can use more memory than it asked for",
    "gpus": "a job can reach other GPUs by changing CUDA_VISIBLE_DEVICES",
}
_AS_ROOT = "run the daemon as root"
_DELEGATE = "start the daemon with `systemd-run --user --scope -p Delegate=yes`, or as root"
_CONTAINER = "cgroups are read-only here; give the container a writable cgroup mount"


def check(own: Mapping[str, Path], mode: str, *, has_gpus: bool) -> Iterator[Finding]:
    """`own` has this process's cgroups, and `mode` is the daemon's --containment."""
    if mode == "off":
        yield Finding("cgroups", "ok", "they are not used (--containment off)")
        return
    status: Status = "problem" if mode == "required" else "note"
    for kind, controller in _KINDS.items():
        if kind == "gpus" and not has_gpus:
            continue
        if obstacle := _obstacle(own, controller):
            why, advice = obstacle
            yield Finding("cgroups", status, f"{_OTHERWISE[kind]}: {why}", advice)
        else:
            how = f"cgroup v{1 if controller in own else 2} {controller}"
            yield Finding("cgroups", "ok", f"{kind} can be enforced, with {how}")


def _obstacle(own: Mapping[str, Path], controller: str) -> tuple[str, str] | None:
    place, is_unified = own.get(controller) or own.get(UNIFIED), controller not in own
    if place is None:
        return f"no cgroup with {controller} is mounted", "mount cgroup2 on /sys/fs/cgroup"
    if os.statvfs(place).f_flag & os.ST_RDONLY:
        return f"{place} is read-only", _CONTAINER
    if controller == "devices" and os.geteuid():
        return "only root may hide devices", _AS_ROOT
    if not all(os.access(path, os.W_OK) for path in (place, place / "cgroup.procs")):
        return f"this user cannot write to {place}", _DELEGATE if is_unified else _AS_ROOT
    is_needed = is_unified and controller != "devices"  # v2 filters devices with no controller
    if is_needed and controller not in (place / "cgroup.controllers").read_text().split():
        advice = (
            f"have it delegated: Delegate=yes in the daemon's systemd unit (and in user@.service, "
            f"for a user's), or +{controller} in the parent's cgroup.subtree_control"
        )
        return f"{controller} is not delegated to {place}", advice
    return None
