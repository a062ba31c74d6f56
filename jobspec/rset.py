"""R version 1 (RFC 20): a concrete set of nodes, with their cores and GPUs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypeVar

from typing_extensions import TypedDict

from skerry.jobspec import hostlist, idset, limits
from skerry.jobspec.constraint import check_property_name
from skerry.jobspec.errors import FormatError, pointer_to, quote
from skerry.jobspec.idset import encode_mask

_Value = TypeVar("_Value")


class RNode(NamedTuple):
    """One node of a resource set, with masks of its cores and GPUs."""

    rank: int
    hostname: str
    cores: int  # a mask of logical ids
    gpus: int = 0
    properties: Collection[str] = ()  # decode gives a sorted tuple


class RSet(NamedTuple):
    """A decoded resource set."""

    nodes: tuple[RNode, ...]  # by ascending rank
    nslots: int | None = None
    starttime: float = 0  # 0 is unset
    expiration: float = 0
    scheduling: Any = None  # opaque; Fluxion keeps its JGF under "graph"


class RankSet(TypedDict):
    """Ranks that have the same cores and GPUs. All three are idsets."""

    rank: str
    children: dict[str, str]


class Execution(TypedDict):
    """The nodes of a resource set, and its times. An expiration of 0 is never."""

    R_lite: list[RankSet]
    nodelist: list[str]
    properties: NotRequired[dict[str, str]]
    nslots: NotRequired[int]
    starttime: float
    expiration: float


class ResourceSet(TypedDict):
    """Flux's resource set R, version 1 (RFC 20)."""

    version: Literal[1]
    execution: Execution
    scheduling: NotRequired[dict[str, Any]]


def encode(
    nodes: Sequence[RNode],
    *,
    nslots: int | None = None,
    starttime: float = 0,
    expiration: float = 0,
) -> ResourceSet:
    entries, nodelist, properties = _encode_one(*nodes[0]) if len(nodes) == 1 else _encode(nodes)
    execution: Execution = {
        "R_lite": entries,
        "nodelist": nodelist,
        "starttime": starttime,
        "expiration": expiration,
    }
    if properties:
        execution["properties"] = properties
    if nslots is not None:
        execution["nslots"] = nslots
    return {"version": 1, "execution": execution}


_Encoded = tuple[list[RankSet], list[str], dict[str, str]]  # R_lite, nodelist, properties


def _encode_one(
    rank: int, hostname: str, cores: int, gpus: int, properties: Collection[str]
) -> _Encoded:
    """Encode one node, as most jobs have, with no sorting or grouping."""
    ranks = str(rank)
    return [_entry(ranks, cores, gpus)], [hostname], dict.fromkeys(sorted(properties), ranks)


def _encode(nodes: Sequence[RNode]) -> _Encoded:
    by_children: dict[tuple[int, int], list[int]] = {}
    by_property: dict[str, list[int]] = {}
    hostnames = []
    for rank, hostname, cores, gpus, properties in sorted(nodes):
        by_children.setdefault((cores, gpus), []).append(rank)
        hostnames.append(hostname)
        for name in properties:
            by_property.setdefault(name, []).append(rank)
    return (
        [_entry(idset.encode(ranks), *masks) for masks, ranks in by_children.items()],
        [hostlist.encode(hostnames)] if hostnames else [],
        {name: idset.encode(ranks) for name, ranks in sorted(by_property.items())},
    )


def _entry(ranks: str, cores: int, gpus: int) -> RankSet:
    children = {"core": encode_mask(cores)}
    if gpus:
        children["gpu"] = encode_mask(gpus)
    return {"rank": ranks, "children": children}


def decode(data: Any) -> RSet:
    """Read R, as parsed from JSON."""
    _expect(data, dict, "")
    if type(data.get("version")) is not int or data["version"] != 1:
        raise _invalid("/version", "expected 1")
    execution = _expect(data.get("execution"), dict, "/execution")
    children = _decode_children(execution.get("R_lite"))
    hostnames = _decode_nodelist(execution.get("nodelist"), len(children))
    properties = _decode_properties(execution.get("properties", {}), children.keys())
    nodes = tuple(
        RNode(rank, hostname, *children[rank], tuple(sorted(properties.get(rank, ()))))
        for rank, hostname in zip(sorted(children), hostnames, strict=True)
    )
    nslots = execution.get("nslots")
    if nslots is not None and _expect(nslots, int, "/execution/nslots") < 1:
        raise _invalid("/execution/nslots", "expected at least 1")
    starttime, expiration = (_decode_time(execution, key) for key in ("starttime", "expiration"))
    if 0 < expiration < starttime:
        raise _invalid("/execution/expiration", "it lies before the start time")
    return RSet(nodes, nslots, starttime, expiration, data.get("scheduling"))


def _decode_children(entries: Any) -> dict[int, tuple[int, int]]:
    by_rank: dict[int, tuple[int, int]] = {}
    for index, entry in enumerate(_expect(entries, list, "/execution/R_lite")):
        where = f"/execution/R_lite/{index}"
        children = _expect(_expect(entry, dict, where).get("children"), dict, f"{where}/children")
        masks = (
            _decode_mask(children.get("core"), f"{where}/children/core"),
            _decode_mask(children.get("gpu", ""), f"{where}/children/gpu"),
        )
        for rank in _read(idset.decode, entry.get("rank"), f"{where}/rank"):
            if rank in by_rank:
                raise _invalid(f"{where}/rank", f"rank {rank} is listed twice")
            by_rank[rank] = masks
        if len(by_rank) > limits.HOSTS:
            raise _invalid(where, f"more than the limit of {limits.HOSTS} nodes")
    return by_rank


def _decode_nodelist(nodelist: Any, ranks: int) -> list[str]:
    where = "/execution/nodelist"
    texts = [_expect(text, str, where) for text in _expect(nodelist, list, where)]
    hostnames = _read(hostlist.decode, ",".join(texts), where)
    if len(hostnames) != ranks:
        raise _invalid(where, f"it names {len(hostnames)} hosts, but R_lite has {ranks} ranks")
    return hostnames


def _decode_properties(properties: Any, ranks: Collection[int]) -> dict[int, list[str]]:
    by_rank: dict[int, list[str]] = {}
    for name, text in _expect(properties, dict, "/execution/properties").items():
        where = pointer_to("/execution/properties", name)
        _read(check_property_name, name, "/execution/properties")
        for rank in _read(idset.decode, text, where):
            if rank not in ranks:
                raise _invalid(where, f"rank {rank} is not in R_lite")
            by_rank.setdefault(rank, []).append(name)
    return by_rank


def _read(read: Callable[[str], _Value], text: Any, where: str) -> _Value:
    _expect(text, str, where)
    try:
        return read(text)
    except FormatError as error:
        raise _invalid(where, str(error)) from None


def _decode_mask(text: Any, where: str) -> int:
    ids = _read(idset.decode, text, where)
    if ids and ids[-1] > limits.CPU_NUMBER:
        raise _invalid(where, f"{quote(text)} has an id above the limit of {limits.CPU_NUMBER}")
    return idset.to_mask(ids)


def _decode_time(execution: dict[str, Any], key: str) -> float:
    seconds: float = execution.get(key, 0)
    if type(seconds) not in (int, float) or not 0 <= seconds < float("inf"):
        raise _invalid(f"/execution/{key}", "expected seconds since the epoch")
    return seconds


def _expect(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        expected = {dict: "a mapping", list: "a list", str: "a string", int: "an integer"}[kind]
        raise _invalid(where, f"expected {expected}")
    return value


def _invalid(where: str, message: str) -> FormatError:
    return FormatError(f"invalid R at {where}: {message}" if where else f"invalid R: {message}")
