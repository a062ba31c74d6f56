"""Why the jobs of a group do not fit together."""

from skerry.jobspec.model import Request
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.reason import Reason
from skerry.scheduler.why import words
from skerry.scheduler.why.prospect import Prospect


def why_never(planner: Planner, group: Request) -> Reason | None:
    if planner.resources.matcher.can_ever_fit(group):
        return None
    sizes = [planner.rationing.sizes.least(member) for member in group.members]
    cores, gpus = sum(size.cores for size in sizes), sum(size.gpus for size in sizes)
    needs = words.quantity("core", cores)
    needs += f" and {gpus:g} GPU{'' if gpus == 1 else 's'}" if gpus else ""
    where = "no one node" if group.same_node else "not even the empty cluster"
    message = f"its {len(sizes)} jobs need {needs} at once, and {where} has room for them all"
    if group.same_node and (largest := _largest_node(planner)):
        message += f"; {largest}"
    return {"code": "unsatisfiable", "cause": "together", "message": message}


def why_not_now(planner: Planner, group: Request, duration: float, now: float) -> Reason:
    """Names the first member that finds no room once those before it have theirs."""
    prospect = Prospect(planner, now)
    if prospect.place(group, duration):
        return {"code": "starting", "message": "its group fits, and starts in the next pass"}
    together = f"its group of {len(group.members)} starts together"
    for number, member in enumerate(group.members, 1):
        if (allocation := prospect.place(member, duration)) is None:
            reason = prospect.why_not_now(member, duration, is_first=False)
            return reason | {"message": f"{together}, and job {number}: {reason['message']}"}
        prospect.suppose(f"job {number} of the group", allocation, duration)
    message = f"{together} on one node, and none has room for all of them now"
    return {"code": "resources_busy", "cause": "together", "message": message}


def _largest_node(planner: Planner) -> str | None:
    nodes = planner.resources.cluster.nodes
    node = max(nodes, key=lambda node: len(node.inventory.cores), default=None)
    if node is None:
        return None
    text = f"{node.name} has {words.quantity('core', len(node.inventory.cores))}"
    excluded = [each for each in node.inventory.excluded if each.resource == "core"]
    if count := sum(each.count for each in excluded):
        text += f", and {count} more that {words.verb('core', count)} excluded ({excluded[0].why})"
    return text
