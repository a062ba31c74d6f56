"""An inventory to and from a node of the resource listing, which a person may have edited.

Keys that describe a node's state are ignored, and whatever has an obvious default may be left out.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from skerry.jobspec.idset import decode, decode_runs, encode
from skerry.jobspec.limits import CPU_NUMBER
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import MAX_GPUS, DiscoveryError, links_between, pci_address
from skerry.scheduler.discovery.usable import scaled
from skerry.scheduler.model.inventory import Core, Exclusion, Gpu, Inventory, MigSlice, Vendor
from skerry.scheduler.model.views.nodes import (
    ExclusionView,
    GpuHardware,
    MigSliceHardware,
    NodeHardware,
    TopologyView,
)

VERSION = 1
_MAX_THREADS = 256  # in a core
_NOUNS = {"core": "core", "cpu": "CPU", "gpu": "GPU", "mig": "MIG slice"}
_EXCLUDED_BY = {
    causes.CPUSET.why: "the cpuset",
    causes.AFFINITY.why: "the affinity mask",
    causes.ISOLATED.why: "core isolation with isolcpus",
    causes.RESERVED.why: "--reserve-cpus",
    causes.QUOTA.why: "the CPU quota",
}
_MAX_DEVICES_NAMED = 8


def _ids(text: object) -> tuple[int, ...]:
    if not isinstance(text, str):
        raise ValueError('expected a set of numbers as a string, such as "0-3,8"')
    return _ids_in(text)


@lru_cache(maxsize=1024)  # Thousands of nodes list the same cores.
def _ids_in(text: str) -> tuple[int, ...]:
    if any(last > CPU_NUMBER for _, last in decode_runs(text)):
        raise ValueError(f"numbers above {CPU_NUMBER} are not supported")
    return tuple(decode(text))


Ids = Annotated[tuple[int, ...], BeforeValidator(_ids)]
Threads = Annotated[Ids, Field(min_length=1, max_length=_MAX_THREADS)]
Id = Annotated[int, Field(ge=0, le=CPU_NUMBER + 1)]
Amount = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, Field(pattern=r"^[!-+\--~]+$")]  # goes into comma-separated variables
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]  # goes to terminals


class _Link(BaseModel):
    gpu: Id
    bandwidth: Amount


class _Gpu(BaseModel):
    id: Id
    vendor: Vendor = "nvidia"
    index: Id | None = None
    pci_bus_id: Annotated[str, AfterValidator(pci_address)] | None = None
    uuid: Name | None = None
    model: Text | None = None
    memory: Amount | None = None
    near_cores: Ids = ()
    pci_bridges: tuple[Text, ...] = ()
    links: tuple[_Link, ...] = ()
    minor: Id | None = None
    exclusive_process: bool = False
    mig_mode: bool = False
    unified_memory: bool = False


class _Slice(BaseModel):
    uuid: Name
    profile: Name
    gpu: Id
    memory: Amount | None = None
    gpu_instance: Id | None = None
    compute_instance: Id | None = None


class _Exclusion(BaseModel):
    resource: Literal["core", "cpu", "gpu", "mig"]
    why: Text
    count: Id | None = None
    cpus: Ids = ()
    devices: tuple[Text, ...] = ()
    advice: Text | None = None


class _Group(BaseModel, extra="forbid"):
    socket: Id = 0
    numa: Id = 0
    cores: Annotated[tuple[Threads, ...], Field(min_length=1)]


class _Topology(BaseModel, extra="forbid"):
    version: int
    groups: Annotated[tuple[_Group, ...], Field(min_length=1)]
    isolated_cores: Ids = ()
    numa_memory: tuple[Amount, ...] = ()
    nvidia_driver: Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]+)*$")] | None = None
    needs_uuids: bool = False


class _CoreCounts(BaseModel):
    total: Id | None = None
    excluded: Id | None = None


class _Node(BaseModel):
    cores: _CoreCounts = _CoreCounts()
    cpus: Ids | None = None
    memory: Amount | None = None
    gpus: Annotated[tuple[_Gpu, ...], Field(max_length=MAX_GPUS)] = ()
    mig: tuple[_Slice, ...] = ()
    excluded: tuple[_Exclusion, ...] = ()
    warnings: tuple[Text, ...] = ()
    topology: _Topology | None = None


def inventory_from(node: Mapping[str, Any]) -> Inventory:
    """Read what `describe` wrote. Raises DiscoveryError, with a pointer into the node."""
    parsed = _parse(node)
    topology = parsed.topology or _plain_topology(parsed)
    cores = _cores(parsed, topology)
    return Inventory(
        cores=cores,
        gpus=_gpus(parsed, len(cores)),
        numa_memory=_memory(parsed, topology, 1 + max(core.numa for core in cores)),
        excluded=tuple(_exclusion(entry, parsed) for entry in parsed.excluded),
        warnings=parsed.warnings,
        nvidia_driver=topology.nvidia_driver,
        needs_uuids=topology.needs_uuids,
    )


def _fault(pointer: str, message: str) -> DiscoveryError:
    return DiscoveryError(f"the recorded node is not valid at {pointer or '/'}: {message}")


def _parse(node: Mapping[str, Any]) -> _Node:
    topology = node.get("topology")
    if isinstance(topology, Mapping) and topology.get("version", VERSION) != VERSION:
        why = f"this Skerry reads {VERSION}, not {topology['version']!r}"
        raise _fault("/topology/version", why)
    try:
        return _Node.model_validate(node)
    except ValidationError as error:
        first = error.errors()[0]
        message = {
            "model_type": "expected an object",
            "tuple_type": "expected a list",
            "string_pattern_mismatch": f"{first['input']!r:.60} has characters not allowed here",
        }.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise _fault("".join(f"/{step}" for step in first["loc"]), message) from None


def _require_distinct(pointer: str, what: str, values: Iterable[Hashable | None]) -> None:
    for value, uses in Counter(values).items():
        if value is not None and uses > 1:
            raise _fault(pointer, f"{what} {value} is listed more than once")


def _plain_topology(node: _Node) -> _Topology:
    """Return one socket, with the CPUs dealt evenly to the cores."""
    cpus = node.cpus or tuple(range(node.cores.total or 0))
    count = node.cores.total or len(cpus)
    if not 0 < count <= len(cpus) <= count * _MAX_THREADS:
        raise _fault("/cpus", f"expected at least one core, and 1 to {_MAX_THREADS} CPUs for each")
    bounds = [i * len(cpus) // count for i in range(count + 1)]
    cores = [encode(cpus[start:end]) for start, end in pairwise(bounds)]
    return _Topology.model_validate({"version": VERSION, "groups": [{"cores": cores}]})


def _cores(node: _Node, topology: _Topology) -> tuple[Core, ...]:
    placed = [(cpus, group) for group in topology.groups for cpus in group.cores]
    isolated = set(topology.isolated_cores)
    cores = tuple(
        Core(position, cpus, group.socket, group.numa, position in isolated)
        for position, (cpus, group) in enumerate(placed)
    )
    cpus = sorted(cpu for core in cores for cpu in core.cpus)
    _require_distinct("/topology/groups", "CPU", cpus)
    for level in ("socket", "numa"):
        numbers = {getattr(core, level) for core in cores}
        if numbers != set(range(len(numbers))):
            raise _fault("/topology/groups", f"{level} numbers must start at 0 and have no gaps")
    remedy = 'change both, or remove "topology"'
    if node.cpus is not None and list(node.cpus) != cpus:
        raise _fault("/cpus", f"/topology/groups has CPUs {encode(cpus)}; {remedy}")
    if node.cores.total not in (None, len(cores)):
        raise _fault("/cores/total", f"/topology/groups has {len(cores)} cores; {remedy}")
    return cores


def _memory(node: _Node, topology: _Topology, numa_nodes: int) -> tuple[int, ...]:
    sizes = topology.numa_memory
    if sizes and len(sizes) != numa_nodes:
        raise _fault("/topology/numa_memory", f"expected {numa_nodes} sizes, one per NUMA node")
    if not node.memory:
        return sizes
    return scaled(sizes if any(sizes) else [1] * numa_nodes, node.memory)


def _gpus(node: _Node, cores: int) -> tuple[Gpu, ...]:
    _require_distinct("/gpus", "id", (gpu.id for gpu in node.gpus))
    _require_distinct("/gpus", "UUID", (gpu.uuid for gpu in node.gpus))
    _require_distinct("/mig", "UUID", (mig.uuid for mig in node.mig))
    for position, gpu in enumerate(node.gpus):
        if gpu.near_cores and max(gpu.near_cores) >= cores:
            raise _fault(f"/gpus/{position}/near_cores", f"core ids end at {cores - 1}")
    parents = {gpu.id for gpu in node.gpus if gpu.vendor == "nvidia"}
    for position, mig in enumerate(node.mig):
        if mig.gpu not in parents:
            raise _fault(f"/mig/{position}/gpu", f"no NVIDIA GPU has the id {mig.gpu}")
    entries = sorted(node.gpus, key=lambda entry: entry.id)
    positions = {entry.id: position for position, entry in enumerate(entries)}
    direct = {
        (positions[entry.id], positions[link.gpu]): link.bandwidth
        for entry in entries
        for link in entry.links
        if link.gpu in positions  # removing a GPU from the file removes the links to it
    }
    gpus = []
    for entry, peers in zip(entries, links_between(len(entries), direct, {}), strict=True):
        own = (mig for mig in node.mig if mig.gpu == entry.id)
        slices = tuple(MigSlice(**mig.model_dump(exclude={"gpu"})) for mig in own)
        derived: dict[str, Any] = {
            "index": entry.id if entry.index is None else entry.index,
            "links": tuple((entries[peer].id, speed) for peer, speed in peers),
            "mig_mode": entry.mig_mode or bool(slices),
            "slices": slices,
        }
        gpus.append(Gpu(**dict(entry) | derived))
    _require_distinct("/gpus", "the", (f"{gpu.vendor} index {gpu.index}" for gpu in gpus))
    return tuple(gpus)


def _exclusion(entry: _Exclusion, node: _Node) -> Exclusion:
    count = entry.count
    if count is None:
        only_cores = [each for each in node.excluded if each.resource == "core"] == [entry]
        stated = node.cores.excluded if only_cores else None
        count = stated or len(entry.cpus or entry.devices) or 1
    return Exclusion(entry.resource, count, entry.why, entry.cpus, entry.devices, entry.advice)


def describe(inventory: Inventory) -> NodeHardware:
    """Return the node's hardware for GET /v1/resources, in bytes and MB/s."""
    return {
        "cpus": encode(cpu for core in inventory.cores for cpu in core.cpus),
        "memory": sum(inventory.numa_memory) or None,
        "gpus": [_gpu_view(gpu) for gpu in inventory.gpus],
        "mig": [_slice_view(mig, gpu) for gpu, mig in inventory.slices],
        "excluded": [_exclusion_view(exclusion) for exclusion in inventory.excluded],
        "warnings": list(inventory.warnings),
        "topology": _topology_view(inventory),
    }


def explain(exclusion: Exclusion, inventory: Inventory) -> str:
    """Return a clause such as "4 of its 44 cores are excluded by the cpuset (CPUs 0-7)".

    Only for GPUs that were not discovered does it include the advice.
    """
    count, why = exclusion.count, exclusion.why
    verb = "is" if count == 1 else "are"
    cpus = f"{_plural('CPU', len(exclusion.cpus))} {encode(exclusion.cpus)}"
    if exclusion.resource == "cpu" and exclusion.cpus:
        return f"{cpus} {verb} excluded ({why})"
    if exclusion.resource == "core":
        lost = sum(each.count for each in inventory.excluded if each.resource == "core")
        cause = f" by {_EXCLUDED_BY[why]}" if why in _EXCLUDED_BY else f": {why}"
        where = f" ({cpus})" if exclusion.cpus else ""
        return f"{count} of its {len(inventory.cores) + lost} cores {verb} excluded{cause}{where}"
    subject = f"{count} {_plural(_NOUNS[exclusion.resource], count)} {verb}"
    if why == causes.NOT_DISCOVERED:
        was = "was" if count == 1 else "were"
        advice = f": {exclusion.advice}" if exclusion.advice else ""
        return f"{subject} on the PCI bus but {was} not discovered{_devices(exclusion)}{advice}"
    return f"{subject} excluded: {why}{_devices(exclusion)}"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def _devices(exclusion: Exclusion) -> str:
    named = ", ".join(exclusion.devices[:_MAX_DEVICES_NAMED])
    more = ", ..." if len(exclusion.devices) > _MAX_DEVICES_NAMED else ""
    return f" ({named}{more})" if named else ""


def _gpu_view(gpu: Gpu) -> GpuHardware:
    return {
        "id": gpu.id,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "pci_bus_id": gpu.pci_bus_id,
        "vendor": gpu.vendor,
        "index": gpu.index,
        "minor": gpu.minor,
        "memory": gpu.memory,
        "near_cores": encode(gpu.near_cores),
        "pci_bridges": list(gpu.pci_bridges),
        "links": [{"gpu": peer, "bandwidth": bandwidth} for peer, bandwidth in gpu.links],
        "exclusive_process": gpu.exclusive_process,
        "mig_mode": gpu.mig_mode,
        "unified_memory": gpu.unified_memory,
    }


def _slice_view(mig: MigSlice, gpu: Gpu) -> MigSliceHardware:
    return {
        "uuid": mig.uuid,
        "profile": mig.profile,
        "gpu": gpu.id,
        "memory": mig.memory,
        "gpu_instance": mig.gpu_instance,
        "compute_instance": mig.compute_instance,
    }


def _exclusion_view(exclusion: Exclusion) -> ExclusionView:
    return {
        "resource": exclusion.resource,
        "count": exclusion.count,
        "cpus": encode(exclusion.cpus),
        "devices": list(exclusion.devices),
        "why": exclusion.why,
        "advice": exclusion.advice,
    }


def _topology_view(inventory: Inventory) -> TopologyView:
    runs = groupby(inventory.cores, lambda core: (core.socket, core.numa))
    topology: TopologyView = {
        "version": VERSION,
        "groups": [
            {"socket": socket, "numa": numa, "cores": [encode(core.cpus) for core in cores]}
            for (socket, numa), cores in runs
        ],
        "isolated_cores": encode(core.id for core in inventory.cores if core.isolated),
        "numa_memory": list(inventory.numa_memory),
        "nvidia_driver": inventory.nvidia_driver,
    }
    return {**topology, "needs_uuids": True} if inventory.needs_uuids else topology
