"""The daemon that this shell would talk to, if there is one."""

import os
from collections import defaultdict
from collections.abc import Iterator

from skerry.api.client import address
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import NoConnectionError, RefusedError
from skerry.api.doctor import Finding
from skerry.api.text import counted
from skerry.api.text.resource_text import enforcement
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.views.nodes import ResourceListingView

_SECONDS = 10.0
_NONE = Finding("daemon", "note", "none is running", "start one with `skerry serve`")
_CURES = {
    "down": "start `skerry agent` there and read its log, or `skerry remove` the node",
    "drained": "when it is mended, `skerry undrain` the node",
}


def check(url: str | None) -> Iterator[Finding]:
    is_named = bool(url or os.environ.get("SKERRY_URL", "").strip())
    if not is_named and not address.may_have_local_daemon():
        yield _NONE
        return
    try:
        client = RestClient(url, patience=0, timeout=_SECONDS)
        listing = client.resources()
    except RefusedError as error:
        yield Finding("daemon", "problem", str(error), "set SKERRY_TOKEN to a token of that daemon")
    except SkerryError as error:
        is_absent = isinstance(error, NoConnectionError) and not is_named
        advice = "check --url or SKERRY_URL, and read the daemon's log"
        yield _NONE if is_absent else Finding("daemon", "problem", str(error), advice)
    else:
        yield from _findings(client.transport.address, listing)


def _findings(where: address.Address, listing: ResourceListingView) -> Iterator[Finding]:
    nodes = counted(listing["totals"]["nodes"], "node")
    rehearsal = ", as a rehearsal" if listing["rehearsal"] else ""
    yield Finding("daemon", "ok", f"it answers at {where}, and has {nodes}{rehearsal}")
    for what, state, how in enforcement(listing):
        if state == "enforced":
            yield Finding("daemon", "ok", f"it enforces {what}: {how}")
        else:
            advice = "see docs/shares.md" if "shares" in what else "see docs/containment.md"
            yield Finding("daemon", "note", f"it does not enforce {what}: {how}", advice)
    names = defaultdict(list)
    for node in listing["nodes"]:
        if node["state"] in _CURES:
            names["", node["state"], node["reason"]].append(node["name"])
        for gpu in node["gpus"]:
            if gpu["state"] == "drained" and gpu["reason"]:
                names[f"GPU {gpu['id']} of ", "drained", gpu["reason"]].append(node["name"])
    for (device, state, why), hosts in names.items():
        message = f"{device}{hostlist.encode(hosts)} is {state}: {why}"
        yield Finding("nodes", "warning", message, _CURES[state])
    for warning in listing["warnings"]:
        yield Finding("nodes", "note", warning, "`skerry resources` shows what is used meanwhile")
