"""Where a job is placed, where its processes really are, and what it has used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from skerry.api.text import counted
from skerry.jobspec import duration, hostlist, idset, size

if TYPE_CHECKING:
    from skerry.scheduler.model.views import jobs as views

_NODES_WITH_UUIDS = 4  # UUIDs differ on every node, so showing them stops nodes from folding
_MOST_LINES = 24
_MOST_PIDS = 4


def placement_lines(placement: Sequence[views.PlacementView]) -> list[str]:
    """Return a line for each set of nodes that gives the job the same resources."""
    alike = defaultdict(list)
    for part in placement:
        alike[_resources(part, len(placement) <= _NODES_WITH_UUIDS)].append(part["node"])
    return [f"{hostlist.encode(nodes)}: {resources}" for resources, nodes in alike.items()]


def _resources(part: views.PlacementView, with_uuids: bool) -> str:
    def uuid(device: views.GrantedGpuView | views.GrantedSliceView) -> str:
        return f" ({device['uuid']})" if with_uuids and device["uuid"] else ""

    words = [counted(part["tasks"], "task")]
    if part["cores"]:
        words.append(f"cores {part['cores']} (CPUs {part['cpus']})")
    if part.get("memory"):
        words.append(f"{size.describe(part['memory'])} of memory")
    for gpu in part["gpus"]:
        share = f"{size.describe(gpu['share'])} of " if "share" in gpu else ""
        words.append(f"{share}GPU {gpu['id']}{uuid(gpu)}")
    words += [f"MIG {mig['profile']} on GPU {mig['gpu']}{uuid(mig)}" for mig in part["mig"]]
    return ", ".join(words)


def usage_rows(used: views.UsageView) -> Iterator[tuple[str, str]]:
    if (seconds := used["cpu_seconds"]) is not None:
        yield "CPU time", duration.describe(seconds)
    if used["peak_memory"]:
        yield "peak memory", size.describe(used["peak_memory"])
    if used["gpu_utilisation"] is not None:
        yield "GPU utilisation", f"{used['gpu_utilisation']:.0f}%"
    if used["peak_gpu_memory"] is not None:
        yield "peak GPU memory", size.describe(used["peak_gpu_memory"])


def process_lines(live: views.ProcessesView) -> list[str]:
    """Return a line for each set of alike processes, those on a GPU first."""
    parts = {part["node"]: part for part in live["placement"]}
    alike = defaultdict(list)
    for process in sorted(live["processes"], key=lambda each: not each["gpus"]):
        node = f"{process['node']}: " if len(parts) > 1 else ""
        part = parts.get(process["node"])
        where = "a rehearsal, so not pinned" if live["rehearsal"] else _where(process, part)
        alike[node, process["command"], where].append(process["pid"])
    lines = [f"{node}{_who(name, pids)}: {where}" for (node, name, where), pids in alike.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["and more, which --processes lists"]
    return lines


def _who(command: str | None, pids: list[int | None]) -> str:
    if command is None:
        return "a process that the driver knows by another pid"
    more = f" and {len(pids) - _MOST_PIDS} more" if len(pids) > _MOST_PIDS else ""
    return f"{command} (pid {', '.join(map(str, pids[:_MOST_PIDS]))}{more})"


def _where(process: views.ProcessView, part: views.PlacementView | None) -> str:
    assigned = {each["uuid"] for each in part["gpus"] + part["mig"]} if part else set()
    words = []
    if cpus := process["cpus"]:
        beyond = set(idset.decode(cpus)) - set(idset.decode(part["cpus"] if part else ""))
        words.append(f"CPUs {cpus}" + (f" ({idset.encode(beyond)} not assigned)" if beyond else ""))
    for gpu in process["gpus"] or ():
        memory = f"{size.describe(gpu['memory'])} on " if gpu["memory"] else ""
        name = "an excluded GPU" if gpu["id"] is None else f"GPU {gpu['id']}"
        note = "" if gpu["uuid"] in assigned else ", not assigned"
        words.append(f"{memory}{name} ({gpu['uuid']}{note})")
    if assigned and not process["gpus"]:
        words.append("GPUs unknown" if process["gpus"] is None else "no GPU")
    return ", ".join(words)
