"""Arithmetic on columns agrees with the same on each node's number."""

import operator
import random

from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.column import Column, best_of

NODES = 40


def any_numbers(rng):
    unit = 1 << rng.choice([0, 0, 20])
    return [rng.getrandbits(rng.choice([0, 2, 3, 70])) * unit for _ in range(NODES)]


def numbers_in(column):
    return [column.total(1 << rank) for rank in range(NODES)]


def test_each_operation_gives_what_it_would_node_by_node():
    rng = random.Random(1)
    for _ in range(60):
        ours, theirs, nodes = any_numbers(rng), any_numbers(rng), rng.getrandbits(NODES) | 1
        one, other, number = Column.of(ours), Column.of(theirs), rng.choice(theirs) or 3
        among = {rank: ours[rank] for rank in range(NODES) if nodes >> rank & 1}
        most = max(among.values())

        assert numbers_in(one + other) == list(map(operator.add, ours, theirs))
        assert numbers_in(one // number) == [each // number for each in ours]
        assert numbers_in(one.lesser(other)) == list(map(min, ours, theirs))
        assert numbers_in(one.greater(other)) == list(map(max, ours, theirs))
        assert one.total(nodes) == sum(among.values())
        assert one.at_least(number, nodes) == to_mask(r for r in among if among[r] >= number)
        assert one.greatest(nodes) == (most, to_mask(r for r in among if among[r] == most))


def test_the_best_nodes_are_those_that_no_other_beats_in_what_is_needed():
    cores, gpus = Column.of([2, 9, 8, 4, 4, 3]), Column.of([3, 0, 1, 2, 2, 2])

    assert best_of(0b111111, [(cores, 8), (gpus, 4)]) == to_mask([0, 2, 3])
