"""A launch, cut up by node and put on the wire. No node is sent what grows with the job's size."""

import os
import pwd
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import parse
from skerry.scheduler.fleet.hub.remote_node import Part
from skerry.scheduler.model.allocation import Allocation, Grant, Slot
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import Host, Launch, NodeTaskLayout, Notice, Owner
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import layout
from skerry.scheduler.node.launch.hooks import rendezvous
from skerry.scheduler.node.launch.ranks import task_ranks

Order = dict[str, Any]


class RefittedError(SkerryError):
    """The grant was made from hardware that the node no longer has."""


def split(launch: Launch, hostfile: str = "") -> list[Launch]:
    """One for each grant. Raises SkerryError if the job cannot be laid out."""
    grants, entries = launch.allocation.grants, launch.jobspec.tasks
    if len(grants) == 1:
        return [launch]
    crews = layout.lay_out(launch.jobspec, launch.allocation, launch.hosts)
    counts = [sum(crew.size for crew in node) for node in crews]
    ranks, size = task_ranks(launch, counts, hostfile), sum(counts)
    meeting = rendezvous.meeting_of(launch, ranks)
    launches = []
    for node, (grant, host) in enumerate(zip(grants, launch.hosts, strict=True)):
        own = [(entries.index(crew.task), crew.size, crew.slot) for crew in crews[node]]
        share = NodeTaskLayout(node, len(grants), size, ranks[node], own, meeting)
        launches.append(
            launch._replace(allocation=Allocation((grant,)), hosts=(host,), share=share)
        )
    return launches


class Documents:
    """A jobspec goes to many nodes, or many times to one, but is written out once."""

    def __init__(self) -> None:
        self._last: tuple[object, bytes] = None, b""

    def of(self, jobspec: Jobspec) -> bytes:
        if self._last[0] is not jobspec.document:
            self._last = jobspec.document, orjson.dumps(jobspec.document)
        return self._last[1]


def write(part: Part) -> Order:
    launch = part.launch
    assert launch, "a part with no launch has no order"
    grant, share = launch.allocation.grants[0], launch.share
    cores, gpus, slices = _masks(grant)
    return {
        "inventory": part.digest,
        "grant": (cores, gpus, slices, grant.gpu_shares, grant.memory, grant.exclusive),
        "slots": [(slot.label, *_masks(slot)) for slot in grant.slots],
        "share": share and {**share._asdict(), "crews": list(map(_write_crew, share.crews))},
        "address": launch.hosts[0].address,
        "user": user_of(launch.uid),
        "copy": launch.copy,
        "is_leased": launch.is_leased,
        "owners": [
            (owner.job, owner.attempt, held.memory, held.exclusive)
            for owner in launch.owners
            if (held := owner.grants.get(grant.rank))
        ],
        "warnings": launch.warnings,
        "token": launch.token,
        "duration": launch.jobspec.duration,
        "max_output": part.kept_limit.size,
        "appends": launch.appends,
    }


def read(
    key: PartKey,
    order: Order,
    document: bytes,
    *,
    name: str,
    url: str,
    inventories: Mapping[str, Inventory],
) -> Launch:
    """Raises SkerryError if it must not run here."""
    if (inventory := inventories.get(order["inventory"])) is None:
        raise RefittedError("the node's hardware changed before the job could start")
    cores, gpus, slices, shares, memory, exclusive = order["grant"]
    masks = int(cores, 16), int(gpus, 16), int(slices, 16)
    slots = tuple(map(_slot, order["slots"]))
    grant = Grant(key.rank, *masks, tuple(map(tuple, shares)), memory, exclusive, slots)
    share = order["share"]
    crews = [(entry, size, _slot(slot)) for entry, size, *slot in share["crews"]] if share else []
    jobspec = _parse(document)
    return Launch(
        job=key.job,
        attempt=key.attempt,
        jobspec=jobspec._replace(duration=order["duration"]),
        allocation=Allocation((grant,)),
        hosts=(Host(name, inventory, order["address"]),),
        uid=local_uid(*order["user"]),
        copy=order["copy"],
        url=url,
        token=order["token"],
        share=share and NodeTaskLayout(**share | {"crews": crews}),
        is_leased=order["is_leased"],
        warnings=[Notice(*each) for each in order["warnings"]],
        appends=order["appends"],
        max_output=order["max_output"],
        owners=tuple(
            Owner(job, attempt, {key.rank: Grant(key.rank, 0, memory=size, exclusive=is_whole)})
            for job, attempt, size, is_whole in order["owners"]
        ),
    )


def _masks(holder: Grant | Slot) -> tuple[str, str, str]:
    """JSON has no room for a mask of more than 64 cores."""
    return f"{holder.cores:x}", f"{holder.gpus:x}", f"{holder.slices:x}"


def _write_crew(crew: tuple[int, int, Slot]) -> tuple[object, ...]:
    entry, size, slot = crew
    return entry, size, slot.label, *_masks(slot)


def _slot(written: Sequence[str]) -> Slot:
    return Slot(written[0], *(int(mask, 16) for mask in written[1:]))


@lru_cache(maxsize=16)
def _parse(document: bytes) -> Jobspec:
    return parse(orjson.loads(document))


def user_of(uid: int) -> tuple[int, str]:
    return uid, account(uid)[0]


def local_uid(uid: int, name: str) -> int:
    if os.geteuid():  # only root runs jobs as others
        return os.geteuid()
    try:
        here = pwd.getpwuid(uid).pw_name if uid else name
    except KeyError:
        return uid
    if here != name:
        raise SkerryError(f"uid {uid} is {name} on the daemon's node, but {here} on this one")
    return uid
