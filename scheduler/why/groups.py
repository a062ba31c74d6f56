"""Why the jobs of a group can never fit together."""

from skerry.jobspec.model import Request
from skerry.scheduler.match.plan import Plan
from skerry.scheduler.match.refusal import closest_host
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.why import words


def why_never(planner: BackfillScheduler, group: Request) -> Reason | None:
    if planner.resources.matcher.can_ever_fit(group):
        return None
    sizes = [planner.rationing.sizes.least(member) for member in group.members]
    cores, gpus = sum(size.cores for size in sizes), sum(size.gpus for size in sizes)
    needs = words.quantity("core", cores)
    needs += f" and {words.number(gpus)} GPU{'' if gpus == 1 else 's'}" if gpus else ""
    where = "no one node" if group.same_node else "not even the empty cluster"
    message = f"its {len(sizes)} jobs need {needs} at once, and {where} has room for them all"
    reason: Reason = {"code": "unsatisfiable", "cause": "together", "message": message}
    resources, plan = planner.resources, planner.resources.matcher.plan(group)
    if not group.same_node or not isinstance(plan, Plan):
        return reason
    if (closest := closest_host(plan, resources.state.site)) is None:
        return reason
    node, (resource, wanted, available, _) = resources.cluster.nodes[closest[0]], closest[1]
    message += f"; {node.name} has {words.quantity(resource, words.at_most(resource, available))}"
    if resource not in ("core", "gpu"):  # Else the sentence has said how much they need.
        message += f", of {words.bare(resource, words.more_than(resource, wanted, available))}"
    excluded = [each for each in node.inventory.excluded if each.resource == resource == "core"]
    if count := sum(each.count for each in excluded):
        whys = words.series(list(dict.fromkeys(each.why for each in excluded)))
        message += f", and {count} more that {words.verb('core', count)} excluded ({whys})"
    reason |= {"resource": resource, "requested": wanted, "available": available, "per": "node"}
    return reason | {"node": node.name, "message": message}
