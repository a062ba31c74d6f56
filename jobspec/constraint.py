"""Constraints (RFC 31): a test that each node of a job must pass."""

from collections.abc import Collection
from typing import NamedTuple


class Constraint(NamedTuple):
    operator: str  # and, or, not, properties, hostlist, ranks
    operands: tuple["Constraint", ...] = ()  # of and, or, not
    values: tuple[str, ...] = ()  # of the others, as written

    def matches(self, rank: int, hostname: str, properties: Collection[str]) -> bool:
        raise NotImplementedError
