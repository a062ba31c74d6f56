"""Barriers across nodes, when the daemon is replaced or its answers are lost."""

import time

import pytest

from skerry.scheduler.daemon.barriers import Barriers
from skerry.scheduler.model.events import PartAtBarrier, PartEnded, PartFailed, PartKey
from tests.scheduler.node.rig import grant, job, keys, task
from tests.system.mpi.jobs import speaker

pytestmark = pytest.mark.slow

EXCHANGES = """
init()
for turn in range({turns}):
    put(f"{{turn}}-{{rank}}", turn + rank)
    barrier()
    assert [int(get(f"{{turn}}-{{n}}")) for n in range(size)] == [turn + n for n in range(size)]
ask("cmd=finalize")
"""


class Hub:
    """Stands where the daemon does, and loses the answers to the parts and rounds in `losing`."""

    def __init__(self, node, parts, losing=()):
        self.heard, self.lost = [], set()
        self._node, self._losing, self._read = node, losing, 0
        self._barriers = Barriers(self._pass, time.time)
        self._barriers.expect(parts)

    def _pass(self, part, number, pairs):
        if (part.rank, number) in self._losing:
            self.lost.add((part.rank, number))
        else:
            self._node.runner.pass_barrier(part, number, pairs)

    def until(self, condition):
        def serve():
            for report in self._node.reports[self._read :]:
                self._read += 1
                self.heard += self._barriers.on_report(report)
            return condition()

        self._node.until(serve)

    def of(self, kind):
        return [report for report in self.heard if isinstance(report, kind)]


@pytest.mark.parametrize("number", range(4))
def test_a_new_daemon_finishes_a_round_that_only_some_nodes_passed(node, number):
    command = speaker(EXCHANGES.format(turns=2))
    launch = job(task(command), grants=[grant(1, rank=rank) for rank in range(3)])
    parts = keys(launch)
    hub = Hub(node, parts, losing={(2, number)})
    node.runner.launch(launch)
    if number == 3:  # the last: the other nodes end, and are forgotten with what they put
        hub.until(lambda: len(hub.of(PartEnded)) == 2)
        parts = parts[2:]
    else:
        hub.until(lambda: sum(getattr(one, "number", 0) > number for one in node.reports) == 2)
    assert hub.lost

    node.open(adopt=[(parts, None, 1.0)])
    hub = Hub(node, parts)
    hub.until(lambda: len(hub.of(PartEnded)) == len(parts))
    assert not hub.of(PartFailed)
    assert {report.status for report in hub.of(PartEnded)} == {0}


def test_a_part_that_reconnects_is_answered_again():
    answers = []
    barriers = Barriers(lambda *answer: answers.append(answer), time.time)
    first, second = parts = [PartKey(1, 1, 0), PartKey(1, 1, 1)]
    barriers.expect(parts)
    for part, pairs in (first, {"a": "1"}), (first, {"a": "1"}), (second, {"b": "2"}):
        assert not answers
        assert not barriers.on_report(PartAtBarrier(part, 0, pairs, 2))
    barriers.on_report(PartAtBarrier(first, 1, {"a": "1"}, 2))
    barriers.on_report(PartAtBarrier(second, 0, {"b": "2"}, 2))
    assert answers == [(part, 0, {"a": "1", "b": "2"}) for part in (first, second, second)]


def test_a_new_daemon_fails_a_job_whose_other_node_has_left():
    barriers = Barriers(pytest.fail, time.time)
    (failure,) = barriers.on_report(PartAtBarrier(PartKey(1, 1, 0), 2, {}, 2))
    assert failure.note.startswith("a task exited while others waited for it")


def test_an_earlier_attempt_is_not_counted():
    barriers = Barriers(pytest.fail, time.time)
    barriers.expect([PartKey(1, 2, 0), PartKey(1, 2, 1)])
    assert not barriers.on_report(PartAtBarrier(PartKey(1, 1, 0), 0, {}, 2))
    assert not barriers.on_report(PartAtBarrier(PartKey(1, 2, 1), 0, {}, 2))
