"""Checks a reason against the jobs' allocations and the inventories. It uses no matcher.

Each claim is struck from the sentence as it is checked, and at the end no digit may be left.
"""

import re
from collections import Counter
from functools import partial
from itertools import combinations
from math import inf

from pytest import approx

from skerry.jobspec import hostlist, size
from skerry.jobspec.idset import mask_ids
from tests.scheduler.core.bench import name, reserved_ids
from tests.scheduler.core.untidy import LENT_MEMORY

MPS_CLIENTS = 3  # in these tests
AMOUNT = r"(none|[\d.,]+(?: [KMGT]?B)?)"
ID = r"f[1-9A-Za-z]{2}\b"
PLACES = ("node", "slot", "socket", "numanode", "rack")
SIZES = ("memory", "gpu-memory")
CAUSES = {
    "busy": "(?:is|are) busy",
    "exclusive": "(?:is|are) held whole",
    "withdrawn": "ha(?:s|ve) parts out",
    "constraint": "fails? its constraint",
    "too_small": "(?:is|are) too small",
    "gpu_filter": "ha(?:s|ve) other GPUs",
    "locality": "cannot keep",
}


def amount(text):
    if text == "none":
        return 0
    return size.parse(text) if text.endswith("B") else float(text.replace(",", ""))


def seconds(text):
    units = {"s": 1, "m": 60, "h": 3600}
    return sum(int(part[:-1]) * units[part[-1]] for part in text.split())


def reads_as(text, value):
    return amount(text) == (approx(value, rel=0.1) if text.endswith("B") else value)


class Sentence:
    def __init__(self, text):
        self.text = text

    def take(self, pattern):
        if found := re.search(pattern, self.text):
            self.text = self.text[: found.start()] + "~" + self.text[found.end() :]
        return found

    def check_is_used_up(self):
        names = rf"node(\d|\[[\d,-]+\])|{ID}|(mig-)?\dg\.\d+gb|job \d of the group|R570|takes 48"
        assert not re.search(r"\d", re.sub(names, "", self.text)), f"unchecked: {self.text}"


class Shelf:
    """What is left of one node for one request, if those jobs hold their allocations."""

    def __init__(self, recount, node, holdings, *, in_service=True, is_filtered=True):
        history, inventory = recount.history, node.inventory
        model = is_filtered and recount.request.gpu and recount.request.gpu.model
        self.node, self.mps = node, history.mps
        self.gpus = {g.id: g for g in inventory.gpus if not model or g.model == model}
        self.slices = {n: s for n, (g, s) in enumerate(inventory.slices) if g.id in self.gpus}
        self.lost_gpus = {gpu for on, gpu in history.gpus_out if on == node.name and in_service}
        is_lent = in_service and not recount.parent and (node.name, 0) in history.cpus_out
        self.lost_cores = {0} if is_lent else set()
        self.grants = [
            (who, grant)
            for who, held in holdings
            for grant in held.grants
            if grant.rank == node.rank
        ]
        grants = [grant for _, grant in self.grants]
        self.is_whole = any(grant.exclusive for grant in grants)
        self.memory = sum(inventory.numa_memory) - sum(grant.node_memory for grant in grants)
        self.memory -= LENT_MEMORY * is_lent
        self.taken = {
            kind: {n for grant in grants for n in mask_ids(getattr(grant, kind))}
            for kind in ("cores", "gpus", "slices")
        }
        self.shares, self.drawn = Counter(), Counter()
        for grant in grants:
            self.shares.update(dict(grant.gpu_shares))
            self.drawn.update(dict(grant.pools))
        self.is_unified = any(gpu.unified_memory for gpu in self.gpus.values())

    def meet(self, other):
        self.grants += other.grants
        self.is_whole |= other.is_whole
        self.memory = min(self.memory, other.memory)
        self.taken = {kind: ids | other.taken[kind] for kind, ids in self.taken.items()}
        self.shares |= other.shares
        self.drawn |= other.drawn

    def _whole(self):
        return {gpu for gpu, each in self.gpus.items() if not each.mig_mode}

    def _shareable(self):
        return {g for g in self._whole() if self.mps or not self.gpus[g].exclusive_process}

    def _profile(self, kind):
        return {n for n, piece in self.slices.items() if kind in ("mig", f"mig-{piece.profile}")}

    def cores(self):
        ids = {core.id for core in self.node.inventory.cores}
        return set() if self.is_whole else ids - self.taken["cores"] - self.lost_cores

    def rooms(self):
        usable = () if self.is_whole else self._shareable() - self.taken["gpus"] - self.lost_gpus
        return {gpu: self.gpus[gpu].memory - self.shares[gpu] for gpu in usable}

    def free(self, kind, share=0):
        """For gpu-memory and mps-client, in shares of that size."""
        if self.is_whole:
            return 0
        if kind == "core":
            return len(self.cores())
        if kind == "gpu":
            return len(self._whole() - self.taken["gpus"] - set(self.shares) - self.lost_gpus)
        if kind == "device":
            return self.free("gpu") + self.free("mig")
        if kind.startswith("mig"):
            parents = self.node.inventory.slices
            free = self._profile(kind) - self.taken["slices"]
            return sum(parents[n][0].id not in self.lost_gpus for n in free)
        if kind == "memory":
            return max(self.memory, 0)
        if kind == "gpu-memory":
            shares = sum(room // share for room in self.rooms().values())
            return min(shares, self.free("memory") // share) if self.is_unified else shares
        if kind == "mps-client":
            left = {g: MPS_CLIENTS - self.drawn[f"gpu{g}:mps-client"] for g in self.gpus}
            return sum(min(room // share, left[g]) for g, room in self.rooms().items())
        return sum(pool.amount for pool in self.node.pools if pool.type == kind) - self.drawn[kind]

    def held(self, kind):
        """How much in all, and each job's part."""
        parts = Counter()
        for who, grant in self.grants:
            parts[who] += self._part(kind, grant)
        if kind not in ("gpu", "device"):
            return sum(parts.values()), +parts
        whole = sum(self._part(kind, grant._replace(gpu_shares=())) for _, grant in self.grants)
        return whole + len(self._whole() & set(self.shares)), +parts

    def _part(self, kind, grant):
        cores, gpus, slices = (set(mask_ids(mask)) for mask in grant[1:4])
        if grant.exclusive:
            parents = self.node.inventory.slices
            cores |= {core.id for core in self.node.inventory.cores} - self.lost_cores
            gpus |= self._whole() - self.lost_gpus
            slices |= {n for n in self.slices if parents[n][0].id not in self.lost_gpus}
        shares = {gpu: held for gpu, held in grant.gpu_shares if gpu in self.gpus}
        if kind == "core" or kind in PLACES:
            return len(cores)
        if kind == "gpu":
            fractions = sum(held / self.gpus[gpu].memory for gpu, held in shares.items())
            return len(gpus & self._whole()) + fractions
        if kind == "device":
            return self._part("gpu", grant) + self._part("mig", grant)
        if kind.startswith("mig"):
            return len(slices & self._profile(kind))
        if kind == "gpu-memory":
            return sum(shares.values()) + sum(self.gpus[g].memory for g in gpus & self._shareable())
        if kind == "mps-client":
            return sum(dict(grant.pools).get(f"gpu{gpu}:mps-client", 0) for gpu in self.gpus)
        return grant.node_memory if kind == "memory" else dict(grant.pools).get(kind, 0)

    def numbers(self, each, slots):
        """(wanted, available) of each resource, as a reason would give them."""
        found = {kind: (n * slots, self.free(kind, n)) for kind, n in each.items()}
        if share := each.get("gpu-memory"):
            fitting = self.free("gpu-memory", share)
            largest = max(self.rooms().values(), default=0)
            found["gpu-memory"] = share * slots, fitting * share or largest
            if self.mps and fitting >= slots:
                found["mps-client"] = slots, self.free("mps-client", share)
            if self.is_unified:
                found["memory"] = (each.get("memory", 0) + share) * slots, self.free("memory")
                if not fitting:
                    found["gpu-memory"] = share * slots, min(largest, self.free("memory"))
        return found

    def takes(self, each, slots, *, alone=False):
        is_enough = all(found >= wanted for wanted, found in self.numbers(each, slots).values())
        return is_enough and not (alone and self.grants)


class Recount:
    def __init__(self, history, job, request=None):
        self.history, self.job, self.bench = history, job, history.bench
        self.request, self.parent = request or job.request, job.attributes.parent
        self.queue = self.bench.table.instance(self.parent).scheduler.view
        self.nodes = self.queue.resources.cluster.nodes
        self.running = [
            each for each in self.bench.running if each.attributes.parent == self.parent
        ]
        self.holdings = [(name(each), each.allocation) for each in self.running]
        self.away = history.down | (set() if self.parent else history.drained)
        self.reservations = []  # those that narrow what is free
        if wish := history.wishes.get(self.request):
            self.wish, self.each = wish, dict(wish.each)
            if history.mig_as_gpu and self.each.get("gpu") == 1:
                self.each["device"] = self.each.pop("gpu")
            self.unit = wish.slots if wish.nodes else 1  # how many slots must share a node

    def check(self, reason):
        said = Sentence(reason["message"])
        said.take(rf"this instance has only what job {ID}")
        if found := said.take(r"its group of (\d) starts"):
            assert int(found[1]) == len(self.request.members)
        code = reason["code"]
        if code == "queued":
            self._queued(reason, said)
        elif code in ("cap", "over_limit"):
            self._cap(reason, said)
        elif code == "reserved":
            self._reserved(reason, said)
        elif code == "unsatisfiable" and self.request.members:
            self._group_refused(reason, said)
        elif found := said.take(r"and job (\d): "):
            member = Recount(self.history, self.job, self.request.members[int(found[1]) - 1])
            (member._shortage if found[1] == "1" else member._later_member)(reason, said, False)
        elif "resource" in reason:
            self._shortage(reason, said, True)
        self._hint(reason, said)
        self._estimate(reason)
        said.check_is_used_up()

    # What is free

    def shelf(self, node):
        shelf, now = Shelf(self, node, self.holdings), self.bench.now
        dated = [each for each in self.reservations if each.start < inf]
        kept = partial(reserved_ids, self.queue)
        for at in {each.start for each in dated}:
            then = [(name(j), j.allocation) for j in self.running if self.queue.end_of(j.id) > at]
            then += [("", kept(each)) for each in dated if each.start <= at < each.end]
            if at < now + (self.job.span or inf):
                shelf.meet(Shelf(self, node, then))
        for claim in (each for each in self.reservations if each.start == inf):
            claimed = Shelf(self, node, [("", kept(claim))])
            memory = shelf.memory - claimed.held("memory")[0]
            shares, drawn = shelf.shares + claimed.shares, shelf.drawn + claimed.drawn
            shelf.meet(claimed)
            shelf.memory, shelf.shares, shelf.drawn = memory, shares, drawn
        return shelf

    def empty(self, node, **options):
        return Shelf(self, node, [], **{"in_service": False} | options)

    def is_allowed(self, node):
        return not self.request.constraint or "fast" in node.properties

    def cause_on(self, node, never):
        def takes(shelf):
            return shelf.takes(self.each, self.unit, alone=self.wish.is_exclusive)

        if not self.is_allowed(node):
            return "constraint"
        if not takes(self.empty(node)):
            return "gpu_filter" if takes(self.empty(node, is_filtered=False)) else "too_small"
        if never:
            return "fitting"
        if node.name in self.away:
            return "drained"
        if not takes(self.empty(node, in_service=True)):
            return "withdrawn"
        if takes(self.shelf(node)):
            return "fitting"
        if takes(shelf := Shelf(self, node, self.holdings)):
            return "reserved"
        return "exclusive" if shelf.is_whole else "busy"

    def fits(self, shelves):
        wish, each = self.wish, self.each
        if wish.nodes:
            return (
                sum(s.takes(each, wish.slots, alone=wish.is_exclusive) for s in shelves)
                >= wish.nodes
            )
        return self.room(shelves) >= wish.slots

    def room(self, shelves):
        return sum(s.takes(self.each, n + 1) for s in shelves for n in range(self.wish.slots))

    def in_service(self):
        return [n for n in self.nodes if self.is_allowed(n) and n.name not in self.away]

    def kind(self, resource):
        return "device" if resource == "gpu" and "device" in self.each else resource

    # Shortages

    def _shortage(self, reason, said, is_whole_job):
        never = reason["code"] == "unsatisfiable"
        if reason["cause"] in ("together", "unknown_type") or said.take("each part of the request"):
            return
        self._need(reason, said)
        self._tally(reason, said, never)
        self._exclusions(reason, said, never)
        if self.wish.is_flat:
            self._verdict(reason, never, is_whole_job)
        if found := said.take(r"the GPUs here are .*\)"):
            gpus = [gpu for node in self.nodes for gpu in node.inventory.gpus]
            there = {(gpu.model, size.describe(gpu.memory)) for gpu in gpus}
            assert set(re.findall(r"(\w+) \((.*?)\)", found[0])) == there
        node = next((each for each in self.nodes if each.name == reason["node"]), None)
        if reason["resource"] in ("node", "rack") and reason["per"] == "cluster":
            self._too_few_nodes(reason, said, node, never)
            return
        found = said.take(rf"(?:has|have|closest, with) (?:room for )?{AMOUNT}")
        assert reads_as(found[1], reason["available"]) and amount(found[1]) <= reason["available"]
        if reason["per"] == "cluster":
            assert node is None or node.name in self.away
            self._in_all(reason, said, never, "the cluster has" in reason["message"])
        else:
            numbers = reason["resource"], reason["requested"], reason["available"]
            self._on_node(reason, said, node, *numbers, never)

    def _need(self, reason, said):
        assert reason["requested"] > reason["available"]
        found = said.take(rf"needs {AMOUNT}")
        assert reads_as(found[1], reason["requested"])
        assert amount(found[1]) > reason["available"], "it reads as if there were enough"
        if found := said.take(r"on each of (\d) nodes"):
            assert int(found[1]) == reason["nodes"]["needed"]

    def _tally(self, reason, said, never):
        tally = {cause: n for cause, n in reason["nodes"].items() if n and cause != "needed"}
        assert sum(tally.values()) in (0, len(self.nodes))
        if self.wish.is_flat:
            assert tally == Counter(self.cause_on(node, never) for node in self.nodes)
            assert reason["nodes"]["needed"] == (self.wish.nodes or int(self.wish.slots == 1))
        if found := said.take(r"of (\d) nodes, "):
            assert int(found[1]) == len(self.nodes)
        for cause, words in CAUSES.items():
            if found := said.take(rf"(all )?(\d) (?:nodes )?{words}"):
                assert int(found[2]) == tally[cause]
                assert not found[1] or tally[cause] == len(self.nodes)
        for state, truly in ("down", self.history.down), ("drained", self.history.drained):
            if found := said.take(rf"(node\S+) (?:is|are) {state} \("):
                assert set(hostlist.decode(found[1])) <= truly

    def _exclusions(self, reason, said, never):
        if found := said.take(rf"{AMOUNT} of its memory is lent"):
            assert amount(found[1]) == LENT_MEMORY and (reason["node"], 0) in self.history.cpus_out
        for each in reason["excluded"]:
            node = next(node for node in self.nodes if node.name == each["node"])
            assert self.is_allowed(node)
            assert node.name == reason["node"] or f"on {node.name}, " in reason["message"]
            if each["resource"] == "gpu":
                gpu = int(said.take(r"GPU (\d) is drained")[1])
                assert (node.name, gpu) in self.history.gpus_out and each["count"] == 1
                continue
            found = said.take(r"(\d) of its (\d+) cores (?:is|are) excluded.*?\(CPUs? ([\d-]+)\)")
            reserved = 2 * len(node.inventory.excluded)
            assert (each["count"], each["cpus"]) == (int(found[1]), found[3])
            assert int(found[2]) == len(node.inventory.cores) + reserved
            lent = len(self.empty(node, in_service=True).lost_cores)
            assert (each["count"], each["cpus"]) in [(reserved, "40-41"), (lent, "0")]

    def _verdict(self, reason, never, is_whole_job):
        allowed = filter(self.is_allowed, self.nodes)
        assert never != self.fits([self.empty(node) for node in allowed])
        if never:
            return
        assert not self.fits([self.shelf(node) for node in self.in_service()])
        if is_whole_job:
            in_time = self.fits([self.empty(node, in_service=True) for node in self.in_service()])
            assert in_time == (reason["code"] == "resources_busy")
            if not in_time:
                mended = self.fits([self.empty(node) for node in self.in_service()])
                assert reason["cause"] == ("withdrawn" if mended else "drained")

    def _too_few_nodes(self, reason, said, node, never):
        found = said.take(rf"the cluster has {AMOUNT}|{AMOUNT}(?: of the (\d))? can take it")
        assert amount(found[1] or found[2]) == reason["available"]
        racks = len({each.ancestors for each in self.nodes})
        assert not found[3] or int(found[3]) == racks
        if found[1]:
            assert reason["available"] == (
                racks if reason["resource"] == "rack" else len(self.nodes)
            )
        if self.wish.is_flat:
            assert reason["available"] == reason["nodes"]["fitting"]
            assert reason["requested"] == (self.wish.nodes or 1)
        nouns = {"core": "core", "GPU": "gpu", "of memory": "memory", "of GPU": "gpu-memory"}
        nouns |= {"MIG": "mig", "MPS": "mps-client"} | {n: n for n in ("ssd", "slot", "socket")}
        either = "|".join(nouns)
        if found := said.take(rf"has (?:room for )?{AMOUNT} of the {AMOUNT} ({either})"):
            resource = nouns[found[3]]
            if resource == "mig":
                resource = "mig" + "".join(re.findall(r"\((\dg.*?)\)", said.text)[:1])
                resource = resource.replace("mig", "mig-") if resource != "mig" else resource
            assert amount(found[1]) < amount(found[2])
            self._on_node(reason, said, node, resource, found[2], found[1], never)
        elif said.take(" is in use"):
            assert self.shelf(node).grants
            self._holders(reason, said, [self.shelf(node)], "node", never)
            self._closest(reason, node, never)
        else:
            assert node is None or node.name in self.away
            self._holders(reason, said, None, "node", never)

    def _on_node(self, reason, said, node, resource, wanted, available, never):
        """The numbers may be as written."""

        def agrees(claim, value):
            return reads_as(claim, value) if isinstance(claim, str) else claim == value

        shelf, kind = self.empty(node) if never else self.shelf(node), self.kind(resource)
        is_inner = said.take(" in the best place") or reason["per"] not in ("node", "cluster")
        if self.wish.is_flat:
            truly = shelf.numbers(self.each, self.unit)[kind]
            assert agrees(wanted, truly[0]) and agrees(available, truly[1]), truly
            self._closest(reason, node, never)
        elif is_inner and kind == "core":
            sockets = Counter(node.inventory.cores[core].socket for core in shelf.cores())
            assert any(agrees(available, n) for n in (0, *sockets.values(), len(shelf.cores())))
        elif not is_inner and kind not in (*PLACES, "gpu-memory", "mps-client"):
            assert agrees(available, shelf.free(kind))
        self._share_size(said)
        if found := said.take(r"(node\d) has more, but too"):
            other = next(each for each in self.nodes if each.name == found[1])
            if self.wish.is_flat:
                more = (self.empty if never else self.shelf)(other).numbers(self.each, self.unit)
                assert kind not in more or more[kind][1] / more[kind][0] > truly[1] / truly[0]
        self._holders(reason, said, [shelf], kind, never)

    def _share_size(self, said):
        if found := said.take(rf"in shares of {AMOUNT}"):
            assert reads_as(found[1], self.each["gpu-memory"])

    def _closest(self, reason, node, never):
        """Least must change for it, and no such node has more of what this one is shortest of."""
        if not self.wish.is_flat:
            return
        change = {"reserved": 0, "busy": 1, "exclusive": 1, "withdrawn": 2}
        change |= {"too_small": 3, "gpu_filter": 3} if never else {}

        def distance(node):
            shelf, cause = (self.empty if never else self.shelf)(node), self.cause_on(node, never)
            if self.wish.is_exclusive and change[cause] < 2:
                free = len(shelf.cores() | shelf.lost_cores - shelf.taken["cores"])
                return change[cause], -free * (not shelf.is_whole) / len(node.inventory.cores)
            numbers = shelf.numbers(self.each, self.unit).values()
            return change[cause], -min(available / wanted for wanted, available in numbers)

        others = [each for each in self.nodes if self.cause_on(each, never) in change]
        assert node in others and distance(node) == min(map(distance, others))

    def _in_all(self, reason, said, never, is_everywhere):
        resource, kind = reason["resource"], self.kind(reason["resource"])
        self._share_size(said)
        if resource == "license":
            parts = Counter({who: sum(n for _, n in held.pools) for who, held in self.holdings})
            total = sum(pool.amount for pool in self.queue.resources.cluster.pools)
            assert reason["available"] == total - (0 if never else parts.total())
            self._named(reason, said, parts.total(), Counter() if never else +parts, True)
            return
        nodes = filter(self.is_allowed, self.nodes) if never else self.in_service()
        shelves = [(self.empty if never else self.shelf)(node) for node in nodes]
        share = self.each.get("gpu-memory", 0)
        scale = share if kind == "gpu-memory" else 1

        def free(shelves):
            return sum(shelf.free(kind, share) for shelf in shelves) * scale

        if self.wish.is_flat:
            shelves = [s for s in shelves if self.empty(s.node).takes(self.each, 1)]
            assert not is_everywhere or len(shelves) in (0, len(self.nodes))
            assert reason["available"] == (self.room if kind == "slot" else free)(shelves)
            assert reason["requested"] == self.wish.slots * self.each.get(kind, 1)
            self._holders(reason, said, shelves, kind, never)
        elif kind == "slot":
            self._holders(reason, said, None, kind, never)
        else:  # It takes a matcher to tell which nodes count, but some set of them must add up.
            sizes = [len(self.nodes)] if is_everywhere else range(len(self.nodes))
            sets = [
                c for n in sizes for c in combinations(shelves, n) if free(c) == reason["available"]
            ]
            found = said.take(rf"{AMOUNT} (?:is|are) held by")
            held = [sum(shelf.held(kind)[0] for shelf in each) for each in sets]
            assert any(reads_as(found[1] if found else "none", each) for each in held)
            said.take(r"\d+ other jobs?")

    def _holders(self, reason, said, shelves, kind, never):
        if shelves is None:
            assert set(reason["held_by"]) <= {who for who, _ in self.holdings}
            if found := said.take(r"(\d+) other jobs?"):
                assert int(found[1]) + 3 <= len(self.holdings)
        elif reason["code"] != "reserved":
            counts = [shelf.held(kind) for shelf in shelves]
            parts = sum((parts for _, parts in counts), Counter())
            self._named(reason, said, sum(total for total, _ in counts), parts, kind not in PLACES)

    def _named(self, reason, said, total, parts, has_total):
        named = reason["held_by"]
        assert [parts[who] for who in named] == approx([n for _, n in parts.most_common(3)])
        assert all(who in reason["message"] for who in named)
        others = said.take(r"(\d+) other jobs?")
        assert (int(others[1]) if others else 0) == len(parts) - len(named)
        found = said.take(rf"{AMOUNT}(?: on the node)? (?:is|are) held by")
        assert bool(found) == bool(parts and has_total)
        assert not found or reads_as(found[1], total), f"{total} are held"

    def _later_member(self, reason, said, _):
        """Where its partners would go is the matcher's choice, but they only move free to held."""
        kind, node = self.kind(reason["resource"]), reason["node"]
        if reason["per"] == "node" and kind not in (*PLACES, "gpu-memory", "mps-client"):
            shelf = self.shelf(next(each for each in self.nodes if each.name == node))
            found = re.search(rf"{AMOUNT} (?:is|are) held by", said.text)
            assert reason["available"] <= shelf.free(kind)
            held = shelf.free(kind) + shelf.held(kind)[0] - reason["available"]
            assert reads_as(found[1] if found else "none", held)
        said.text = "".join(re.findall(r"; with .*", said.text))

    # The other kinds

    def _queued(self, reason, said):
        blocker = self.queue.first_in_line
        assert not self.queue.backfills
        assert reason["behind"] == name(blocker) and blocker.request is not self.request
        if "resource" in reason:
            ahead = Recount(self.history, blocker)
            ahead._shortage(reason | {"code": "resources_busy"}, said, True)

    def _reserved(self, reason, said):
        ahead = []
        for job, reservation in self.queue.reserved.items():
            assert job.id != self.job.id, "the reservation that is named is not ahead of it"
            ahead.append(reservation)
            if name(job) == reason["behind"]:
                break
        if found := said.take(r"due to start in ([\dhms ]+)"):
            assert seconds(found[1]) == approx(ahead[-1].start - self.bench.now, rel=0.01)
        if self.request.members:
            return
        if self.job.span:
            ahead = [each for each in ahead if each.start < self.bench.now + self.job.span]
        if self.wish.is_flat:
            self.reservations = ahead[:-1]
            assert self.fits([self.shelf(node) for node in self.in_service()])
            self.reservations = ahead
            assert not self.fits([self.shelf(node) for node in self.in_service()])
            self._tally(reason, said, False)
        if "needs" in said.text:
            self._need(reason, said)
        if self.wish.is_flat and reason["per"] == "node":
            node = next(each for each in self.nodes if each.name == reason["node"])
            numbers = reason["resource"], reason["requested"], reason["available"]
            self._on_node(reason, said, node, *numbers, False)

    def _size(self, job, resource):
        total = 0
        for grant in job.allocation.grants:
            inventory = self.nodes[grant.rank].inventory
            memory = {gpu.id: gpu.memory for gpu in inventory.gpus}
            slices = [inventory.slices[n][0] for n in mask_ids(grant.slices)]
            parts = sum(held / memory[gpu] for gpu, held in grant.gpu_shares)
            parts += sum(1 / len(gpu.slices) for gpu in slices)
            total += (
                grant.cores.bit_count() if resource == "core" else grant.gpus.bit_count() + parts
            )
        return 1 if resource == "job" else total

    def _cap(self, reason, said):
        resource, scope, terms = reason["resource"], reason["scope"], self.job.attributes
        caps = {"user": self.history.caps, "queue": self.history.queue_caps}
        limit = caps.get(scope, {"jobs": terms.max_running})[f"{resource}s"]
        assert reason["limit"] == limit == amount(said.take(rf"may have {AMOUNT}")[1])
        found = said.take(rf"it needs {AMOUNT}")
        assert (amount(found[1]) if found else 1) == approx(reason["requested"], rel=0.05)
        wishes = [self.history.wishes[each] for each in self.request.members or [self.request]]
        if resource == "job":
            assert reason["requested"] == len(wishes)
        elif resource == "core" and all(w.is_flat and not w.is_exclusive for w in wishes):
            cores = sum(w.each["core"] * w.slots * (w.nodes or 1) for w in wishes)
            assert reason["requested"] == cores
        in_use = 0
        if reason["code"] == "cap":
            field = {"user": "user", "queue": "queue", "copies": "submission_id"}[scope]
            alike = [
                j for j in self.running if getattr(j.attributes, field) == getattr(terms, field)
            ]
            in_use = sum(self._size(job, resource) for job in alike)
            assert reason["in_use"] == approx(in_use)
            assert amount(said.take(rf"and {AMOUNT} (?:is|are)")[1]) == approx(in_use, rel=0.05)
        assert ("behind" in reason) == (in_use + reason["requested"] <= limit + 1e-6)

    def _group_refused(self, reason, said):
        wishes = [self.history.wishes[member] for member in self.request.members]
        found = said.take(rf"its (\d) jobs need (\d+) cores?(?: and {AMOUNT} GPUs?)?")
        assert int(found[1]) == len(wishes)
        is_plain = all(wish.is_flat and not wish.is_exclusive for wish in wishes)
        cores = sum(wish.each["core"] * wish.slots * (wish.nodes or 1) for wish in wishes)
        assert not is_plain or int(found[2]) == cores
        if "node" not in reason:
            return
        node = next(each for each in self.nodes if each.name == reason["node"])
        assert all("fast" in node.properties for m in self.request.members if m.constraint)
        assert reads_as(said.take(rf"{node.name} has {AMOUNT}")[1], reason["available"])
        if found := said.take(rf", of {AMOUNT}"):
            assert reads_as(found[1], reason["requested"])
        if found := said.take(r"(\d) more that"):
            assert int(found[1]) == node.inventory.excluded[0].count
        if reason["resource"] in ("core", "memory", "ssd"):
            assert reason["available"] == self.empty(node).free(reason["resource"])

    def _estimate(self, reason):
        """It is when something ends, and by then running jobs leave enough."""
        if (start := reason.get("estimated_start")) is None:
            return
        ends = [
            *(self.queue.end_of(job.id) for job in self.running),
            *(each.end for each in self.queue.reserved.values()),
        ]
        assert any(start == approx(max(end, self.bench.now)) for end in ends)
        if not self.request.members and self.wish.is_flat:
            left = [(0, j.allocation) for j in self.running if self.queue.end_of(j.id) > start]
            assert self.fits([Shelf(self, node, left) for node in self.in_service()])

    def _hint(self, reason, said):
        hint = reason.get("would_start_with")
        found = said.take(
            rf"with (?:a time limit under ([\dhms ]+) |{AMOUNT} ).*it would start now"
        )
        assert bool(found) == bool(hint)
        if hint:
            written = seconds(found[1]) if found[1] else amount(found[2])
            assert hint["count"] * 0.9 <= written <= hint["count"]
