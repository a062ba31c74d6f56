"""What a node can hold jobs to, and the bounds of each part.

When memory runs out, the kernel kills the process with the most points: the thousandths of that
memory that the process holds, plus its `oom_score_adj`. So a job that asked for none starts with as
many points as one that asked can reach. An instance does the same within its owner's points.
"""

import contextlib
import math
import os
import re
from functools import cached_property
from pathlib import Path

from skerry.jobspec import jobid
from skerry.scheduler.model.allocation import Grant
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import MemoryClaim, NodeLaunch
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.launch.binding import Device, devices_in
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.node.shepherd.protocol import Abilities, Bounds

_NVIDIA_MINORS = range(32)  # all that the driver can have, so GPUs that we never saw are hidden too
_CAPABILITY = re.compile(r"^gpu(\d+)/(gi\S+)/access (\d+)$", re.MULTILINE)
_MOST_POINTS = 1000
_UNCHARGED = 32 << 20  # Shared libraries count for points, but may not against a job's limit.
_DAEMON = 1 << 30  # While it is smaller, any job is killed before it.
Claims = tuple[MemoryClaim, ...]  # The last is the job's own, in the instances of the others.


class Enforcer:
    """Turns grants into the bounds that a shepherd of these `abilities` can enforce.

    The driver's files are looked for below `root`.
    """

    def __init__(self, abilities: Abilities, root: Path = Path("/")) -> None:
        self._abilities = abilities
        self._able = {kind for kind, (able, _) in abilities.items() if able}
        self._root = root
        self._bounds_cached = cached(self._bounds, 1024, by_id=1)

    def describe(self, inventory: Inventory | None) -> Enforcement:
        found = dict(self._abilities)
        if inventory and not self._has_gpus(inventory):
            found["gpus"] = True, "the node has no GPUs"
        elif inventory and "gpus" in self._able:
            amd = any(gpu.vendor == "amd" for gpu in inventory.gpus)
            if why := "AMD GPUs cannot be hidden" if amd else self._obstacle(inventory):
                found["gpus"] = False, why
        kinds = "cpus", "memory", "gpus"
        return {kind: {"enforced": found[kind][0], "how": found[kind][1]} for kind in kinds}

    def bounds(self, launch: NodeLaunch) -> Bounds | None:
        """Return the part's bounds, which must not be changed, or None if it needs no cgroup."""
        return self._bounds_cached(launch.host.inventory, launch.grant, claims_of(launch))

    def _bounds(self, inventory: Inventory, grant: Grant, claims: Claims) -> Bounds | None:
        bounds: Bounds = {}
        if "cpus" in self._able and grant.cores:
            bounds["cpus"] = inventory.cpus_of(grant.cores)
        if "memory" in self._able:
            bounds |= _memory_bounds(claims, sum(inventory.numa_memory))
        if "gpus" in self._able and self._has_gpus(inventory) and not self._obstacle(inventory):
            held = devices_in(whole(grant), inventory)
            bounds["gpus"] = self._hidden([one for one in held if one.gpu.vendor == "nvidia"])
        return bounds if bounds or "memory" in self._able else None

    def _has_gpus(self, inventory: Inventory) -> bool:
        """Whether there are GPUs to hide. Excluded NVIDIA ones count: no job should reach them."""
        excluded = any(one.resource == "gpu" for one in inventory.excluded)
        return bool(inventory.gpus or (excluded and self._major("dev/nvidiactl")))

    def _obstacle(self, inventory: Inventory) -> str | None:
        """Return why NVIDIA GPUs cannot be hidden. Their indices must then stay as they are."""
        if any(gpu.vendor == "nvidia" and gpu.minor is None for gpu in inventory.gpus):
            return "the driver does not say which device file is which GPU"
        if not self._major("dev/nvidiactl"):
            return "there is no /dev/nvidiactl, so GPUs are not reached through device files"
        if any(gpu.slices for gpu in inventory.gpus) and not all(self._capabilities):
            return "the MIG capability files in /dev/nvidia-caps are missing"
        return None

    def _hidden(self, held: list[Device]) -> list[tuple[int, list[int]]]:
        minors = {device.gpu.minor for device in held}
        hidden = [(self._major("dev/nvidiactl"), [n for n in _NVIDIA_MINORS if n not in minors])]
        if slices := [(device.gpu.minor, device.slice) for device in held if device.slice]:
            # A slice needs its parent's file, so the parent's other slices are hidden one by one.
            needed = {
                (minor, f"gi{one.gpu_instance}{compute}")
                for minor, one in slices
                for compute in ("", f"/ci{one.compute_instance}")
            }
            major, table = self._capabilities
            others = [n for name, n in table.items() if name[0] in minors and name not in needed]
            hidden.append((major, others))
        return hidden

    @property
    def _capabilities(self) -> tuple[int, dict[tuple[int, str], int]]:
        """The MIG capability files' major, and their minors by the GPU's minor and the instance."""
        files = self._root.glob("dev/nvidia-caps/nvidia-cap*")
        return self._major(next(files, "dev/nvidia-caps")), self._capability_minors

    @cached_property
    def _capability_minors(self) -> dict[tuple[int, str], int]:
        with contextlib.suppress(OSError):
            text = (self._root / "proc/driver/nvidia-caps/mig-minors").read_text()
            return {(int(gpu), name): int(minor) for gpu, name, minor in _CAPABILITY.findall(text)}
        return {}

    def _major(self, name: str | Path) -> int:
        try:
            return os.major((self._root / name).stat().st_rdev)
        except OSError:
            return 0


def _memory_bounds(claims: Claims, node_memory: int) -> Bounds:
    bounds: Bounds = {"oom_score": _oom_score(claims, node_memory)}
    if shared := shared_limits(claims, node_memory):
        bounds["instances"] = [(jobid.encode(one.owner), one.attempt, one.memory) for one in shared]
    if claims[-1].memory and claims[-1] not in shared:
        bounds["memory"] = claims[-1].memory
    return bounds


def claims_of(launch: NodeLaunch) -> Claims:
    owners, grant = launch.owners, launch.grant
    if owners and owners[-1].owner == launch.key.job:
        return owners
    return *owners, MemoryClaim(grant.memory, grant.exclusive)


def shared_limits(claims: Claims, node_memory: int) -> list[MemoryClaim]:
    """Return the claims of the instances that are smaller than what is around them."""
    limits, size = [], node_memory or math.inf
    for claim in claims:
        if claim.owner and 0 < claim.memory < size:
            limits.append(claim)
            size = claim.memory
    return limits


def _oom_score(claims: Claims, node_memory: int) -> int:
    """Return the job's `oom_score_adj`.

    It is negative where the usual range is too narrow. A shepherd that may not set that raises the
    rest of the instance instead.
    """
    score, size = _MOST_POINTS, node_memory
    for memory, exclusive, *_ in claims:
        if memory and not exclusive:  # else there is nobody to be killed in its place
            score -= _points(memory + _UNCHARGED, size)
        size = memory or size
    # What a job books in an instance that asked for none is not kept from the jobs outside.
    is_booked = all(claim.memory for claim in claims)
    return min(score, _points(_DAEMON, node_memory)) if is_booked else score


def _points(memory: int, size: int) -> int:
    return -(-_MOST_POINTS * memory // max(size, 1))
