"""What a real shepherd found that it can enforce, and what to do about the rest."""

import os
from collections.abc import Iterator

from skerry.api.doctor.finding import Finding, Status
from skerry.scheduler.model.parts import Enforcement

_OTHERWISE = {
    "cpus": "tasks are pinned, but can widen their affinity",
    "memory": "a job can use more memory than it asked for",
    "gpus": "a job can reach other GPUs by changing CUDA_VISIBLE_DEVICES",
}
_DELEGATE = "under cgroup v2, with `systemd-run --user --scope -p Delegate=yes`"
_MANUAL = "docs/containment.md says what it takes"


def check(enforcement: Enforcement, mode: str, *, has_gpus: bool) -> Iterator[Finding]:
    """`mode` is the daemon's --containment."""
    if mode == "off":
        yield Finding("cgroups", "ok", "they are not used (--containment off)")
        return
    status: Status = "problem" if mode == "required" else "note"
    for kind, otherwise in _OTHERWISE.items():
        how = enforcement[kind]["how"]
        if not enforcement[kind]["enforced"]:
            yield Finding("cgroups", status, f"{otherwise}: {how}", _advice(kind))
        elif has_gpus or kind != "gpus":
            yield Finding("cgroups", "ok", f"{kind} can be enforced, with {how}")


def _advice(kind: str) -> str:
    if not os.geteuid():
        return _MANUAL
    otherwise = "" if kind == "gpus" else f" or, {_DELEGATE}"
    return f"run the daemon as root{otherwise}; {_MANUAL}"
