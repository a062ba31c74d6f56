"""Where a job runs, or would run."""

from collections import defaultdict
from collections.abc import Sequence

from skerry.api.client import Json
from skerry.api.text import counted
from skerry.jobspec import hostlist, size

_NODES_WITH_UUIDS = 4  # UUIDs differ on every node, so showing them stops nodes from folding


def describe(placement: Sequence[Json]) -> list[str]:
    """One line for each set of nodes that gives the job the same resources."""
    alike = defaultdict(list)
    for part in placement:
        alike[_resources(part, len(placement) <= _NODES_WITH_UUIDS)].append(part["node"])
    return [f"{hostlist.encode(nodes)}: {resources}" for resources, nodes in alike.items()]


def _resources(part: Json, with_uuids: bool) -> str:
    def uuid(device: Json) -> str:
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
