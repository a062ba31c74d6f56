"""A node's launch on the wire."""

import os
import pwd
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_type_hints

import msgspec
import orjson

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import parse
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import Host, NodeLaunch
from skerry.scheduler.node.accounts import account

Order = dict[str, Any]
_BY_REFERENCE = {"jobspec": float, "host": str, "uid": tuple[int, str]}
_Packed = msgspec.defstruct("_Packed", list((get_type_hints(NodeLaunch) | _BY_REFERENCE).items()))


class RefittedError(SkerryError):
    """The grant was made from hardware that the node no longer has."""


class Documents:
    """A jobspec goes to many nodes, or many times to one, but is written out once."""

    def __init__(self) -> None:
        self._last: tuple[object, bytes] = None, b""

    def of(self, jobspec: Jobspec) -> bytes:
        if self._last[0] is not jobspec.document:
            self._last = jobspec.document, orjson.dumps(jobspec.document)
        return self._last[1]


def write(launch: NodeLaunch, digest: str) -> orjson.Fragment:
    references = {"jobspec": launch.jobspec.duration, "host": digest, "uid": user_of(launch.uid)}
    return orjson.Fragment(msgspec.json.encode(launch._asdict() | references))


def read(
    order: Order, document: bytes, *, name: str, url: str, inventories: Mapping[str, Inventory]
) -> NodeLaunch:
    """Raises SkerryError if it must not run here."""
    fields = msgspec.structs.asdict(msgspec.convert(order, _Packed))
    if (inventory := inventories.get(fields["host"])) is None:
        raise RefittedError("the node's hardware changed before the job could start")
    return NodeLaunch(**fields)._replace(
        jobspec=_parse(document)._replace(duration=fields["jobspec"]),
        host=Host(name, inventory),
        uid=local_uid(*fields["uid"]),
        url=url,
    )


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
