"""Replays the expected output of Fluxion's own tests. docs/matching.md lists the differences."""

import json
from dataclasses import replace

import pytest

from skerry.jobspec.idset import decode_mask, to_mask
from skerry.jobspec.request import read_layout
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.model.cluster import Cluster, Group, Node
from tests.needs import each_shared
from tests.scheduler.match.build import GB, Scene, machine

# Fluxion hands out memory in whole pools. Here it is an amount: case -> GB for each job.
EXACT_MEMORY = {"granule.memory-granule.low": 4, "node-locality.two-slots-one-node.lonode": 4}
# So sockets do not run out of pools, and these jobs land elsewhere or start at all.
ELSEWHERE = {"granule.memory-granule.low": {2, 3, 4}}
STARTS_HERE = {"granule.memory-granule.low": {5}}
# Here a slot may span sockets, so these jobs start too. Later steps count on their not running.
SPANS_SOCKETS = {"satisfiability.busy-versus-unsat.low": {5, 6}}


def cluster_of(graph):
    (rack,) = graph["children"]
    (node,) = rack["children"]
    (socket,) = node["children"]
    sockets = socket["count"]
    each = {child["type"]: child["count"] * child["size"] * sockets for child in socket["children"]}
    inventory = machine(each["core"], each.get("gpu", 0), sockets=sockets, memory=each["memory"])
    return Cluster(
        Node(f"node{n}", n, inventory, ancestors=(Group("rack", f"rack{n // node['count']}"),))
        for n in range(rack["count"] * node["count"])
    )


class RebookingCalendar(Calendar):
    def book(self, reservation):
        """Books again a reservation that was dropped."""
        list(self._running.catch_up())
        self._current_table().add(reservation)


class Replay:
    def __init__(self, case):
        self.scene = Scene(cluster_of(case["graph"]), case["policy"])
        self.calendar = RebookingCalendar(self.scene.matcher, self.scene.state)
        self.running, self.reserved = {}, {}

    def apply(self, step, *, keep=True):
        """Returns the status, the start and the allocation."""
        if step["op"] == "cancel":
            return self.cancel(step["job"]), None, None
        request = read_layout(step["jobspec"]["resources"], None, None, None).request
        duration = step["jobspec"]["attributes"]["system"]["duration"]
        if not self.scene.matcher.can_ever_fit(request):
            asked = step["op"] != "allocate" or step.get("check_satisfiability")
            unsatisfiable = asked and not step["expect"].get("never_fits")
            return "unsatisfiable" if unsatisfiable else "busy", None, None
        if step["op"] == "satisfiability":
            return "satisfiable", None, None
        if allocation := self.calendar.match(request, 0, duration):
            if not keep:
                return "allocated", 0, allocation
            self.scene.state.take(allocation)
            self.calendar.add(step["job"], allocation, duration)
            self.running[step["job"]] = allocation
            return "allocated", 0, allocation
        if step["op"] == "allocate":
            return "busy", None, None
        reservation = self.calendar.reserve(step["job"], request, 0, duration)
        allocation = self.calendar.allocation_of(reservation)
        self.reserved[step["job"]] = replace(reservation, portion=None, exactly=allocation)
        return "reserved", reservation.start, allocation

    def cancel(self, job):
        if self.reserved.pop(job, None) is None:
            self.scene.state.release(self.running.pop(job))
            self.calendar.remove(job)
        self.calendar.clear()
        for reservation in self.reserved.values():  # Fluxion's other reservations do not move
            self.calendar.book(reservation)
        return "cancelled"


def in_one_socket(step):
    """The step with its slot kept to one socket, as Fluxion reads it."""
    resources = [{"type": "socket", "count": 1, "with": step["jobspec"]["resources"]}]
    return step | {"jobspec": step["jobspec"] | {"resources": resources}}


def holdings(expected, inventory):
    """What Fluxion lists, and the rest of what it blocks: here a job is granted that too."""
    cores, gpus = (decode_mask(expected.get(kind, "")) for kind in ("core", "gpu"))
    memory = expected.get("memory", 0) * GB
    sockets = 0b11 if expected["exclusive"] else decode_mask(expected.get("exclusive_sockets", ""))
    if not sockets:
        return cores, gpus, memory
    blocked = {core.id for core in inventory.cores if sockets >> core.socket & 1}
    return (
        to_mask(blocked),
        to_mask(gpu.id for gpu in inventory.gpus if gpu.near_cores[0] in blocked),
        inventory.numa_memory[0] * sockets.bit_count(),
    )


def check_resources(case, step, allocation, inventory):
    expected = {int(name[4:]): held for name, held in step["expect"]["resources"].items()}
    wanted = {rank: holdings(held, inventory) for rank, held in expected.items()}
    if case["name"] in EXACT_MEMORY:
        wanted = {r: (*held[:2], EXACT_MEMORY[case["name"]] * GB) for r, held in wanted.items()}
    granted = {grant.rank: (grant.cores, grant.gpus, grant.memory) for grant in allocation.grants}
    if case["compare"] == "counts" or step["job"] in ELSEWHERE.get(case["name"], ()):
        assert amounts(granted) == amounts(wanted)
        return
    assert granted == wanted
    for grant in allocation.grants:
        assert grant.exclusive == expected[grant.rank]["exclusive"]
        listed = decode_mask(expected[grant.rank]["core"])
        in_slots = sum(slot.cores for slot in grant.slots)
        assert in_slots == listed or (listed == grant.cores and not in_slots & ~listed)


def amounts(held):
    cores, gpus, memory = zip(*held.values(), strict=True)
    return sum(map(int.bit_count, cores)), sum(map(int.bit_count, gpus)), sum(memory)


@pytest.mark.parametrize("path", each_shared("match/cases/*.json"))
def test_every_step_ends_as_it_does_in_fluxion(path):
    case = json.loads(path.read_text())
    replay, name = Replay(case), case["name"]
    spans = SPANS_SOCKETS.get(name, set())
    for step in case["steps"]:
        job, expected = step.get("job"), step["expect"]
        if job in spans | STARTS_HERE.get(name, set()):
            assert replay.apply(step, keep=False)[0] == "allocated" != expected["status"]
            if job not in spans:
                continue
        status, start, allocation = replay.apply(in_one_socket(step) if job in spans else step)
        assert (status, start) == (expected["status"], expected.get("at")), step.get("shape")
        if allocation:
            check_resources(case, step, allocation, replay.scene.cluster.nodes[0].inventory)
