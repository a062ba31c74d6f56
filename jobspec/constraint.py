"""Constraints (RFC 31): a test that each node of a job must pass."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from skerry.jobspec import hostlist, idset, limits
from skerry.jobspec.errors import FormatError, JobspecError, located, pointer_to, quote, suggestion

_COMBINING = ("and", "or", "not")
_OPERATORS = (*_COMBINING, "properties", "hostlist", "ranks")
_FORBIDDEN_IN_PROPERTY = re.compile(r"""[!&'"^`|()\x00-\x1f]""")


class Constraint(NamedTuple):
    """An operator with its operands."""

    operator: str  # and, or, not, properties, hostlist, ranks
    operands: tuple["Constraint", ...] = ()  # of and, or, not
    values: tuple[str, ...] = ()  # of the others, as written

    def matches(self, rank: int, hostname: str, properties: Collection[str]) -> bool:
        if self.operator == "properties":
            return all(
                name[1:] not in properties if name[0] == "^" else name in properties
                for name in self.values
            )
        if self.operator == "hostlist":
            names, ranges = _hosts(self.values)
            return hostname in names or any(pattern.names(hostname) for pattern in ranges)
        if self.operator == "ranks":
            return bool(_rank_mask(self.values) >> rank & 1)
        results = (operand.matches(rank, hostname, properties) for operand in self.operands)
        if self.operator == "or":
            return any(results) or not self.operands  # the RFC has an empty `or` match
        return all(results) == (self.operator == "and")

    def hostnames(self) -> Iterator[str]:
        """Yield every host that the constraint names, wanted or not."""
        for term in self._terms("hostlist"):
            for text in term.values:
                for pattern in hostlist.patterns(text):
                    yield from pattern.hosts()

    def _terms(self, operator: str) -> Iterator["Constraint"]:
        if self.operator == operator:
            yield self
        for operand in self.operands:
            yield from operand._terms(operator)


@lru_cache(maxsize=limits.CONSTRAINT_TERMS)
def _hosts(texts: tuple[str, ...]) -> tuple[frozenset[str], list[hostlist.Pattern]]:
    """Read hostlists without expanding ranges, so that a short text never takes much memory."""
    patterns = [pattern for text in texts for pattern in hostlist.patterns(text)]
    names = frozenset(pattern.prefix for pattern in patterns if not pattern.runs)
    return names, [pattern for pattern in patterns if pattern.runs]


@lru_cache(maxsize=limits.CONSTRAINT_TERMS)
def _rank_mask(texts: tuple[str, ...]) -> int:
    mask = 0
    for text in texts:
        for first, last in idset.decode_runs(text):
            mask |= (2 << last) - (1 << first)
    return mask


def check_property_name(name: str) -> None:
    if not 0 < len(name) <= limits.NAME_LENGTH or _FORBIDDEN_IN_PROPERTY.search(name):
        raise FormatError(
            f"{quote(name)} is not a property name: expected 1 to {limits.NAME_LENGTH} "
            "characters, none of them ! & ' \" ^ ` | ( )"
        )


def parse(data: Any, pointer: str = "") -> Constraint:
    """Read a constraint. Raises JobspecError, with pointers that start at `pointer`."""
    return _Reader().read(data, pointer, depth=0)


class _Reader:
    def __init__(self) -> None:
        self.terms = self.characters = self.hosts = 0

    def read(self, data: Any, pointer: str, depth: int) -> Constraint:
        if not isinstance(data, dict) or len(data) > 1:
            why = "expected a mapping with one operator; join several with 'and'"
            raise JobspecError.at(pointer, why)
        if depth * 2 > limits.NESTING:
            raise JobspecError.at(pointer, f"nested deeper than the limit of {limits.NESTING}")
        operator, items = next(iter(data.items()), ("and", []))
        pointer = pointer_to(pointer, operator)
        if operator not in _OPERATORS:
            raise JobspecError.at(pointer, f"unknown operator; {suggestion(operator, _OPERATORS)}")
        if not isinstance(items, list):
            raise JobspecError.at(pointer, "expected a list")
        self.terms += len(items)
        if self.terms > limits.CONSTRAINT_TERMS:
            why = f"the constraint exceeds the limit of {limits.CONSTRAINT_TERMS} terms"
            raise JobspecError.at(pointer, why)
        members = [(item, f"{pointer}/{index}") for index, item in enumerate(items)]
        if operator in _COMBINING:
            return Constraint(operator, tuple(self.read(*each, depth + 1) for each in members))
        return Constraint(operator, (), tuple(self._value(operator, *each) for each in members))

    def _value(self, operator: str, value: Any, pointer: str) -> str:
        if operator == "ranks" and type(value) is int:
            value = str(value)
        if not isinstance(value, str):
            raise JobspecError.at(pointer, "expected a string")
        self.characters += len(value)
        if self.characters > limits.CONSTRAINT_CHARACTERS:
            why = f"the constraint exceeds the limit of {limits.CONSTRAINT_CHARACTERS} characters"
            raise JobspecError.at(pointer, why)
        with located(pointer):
            if operator == "properties":
                check_property_name(value.removeprefix("^"))
            elif operator == "ranks":
                if any(last > limits.HOSTS for _, last in idset.decode_runs(value)):
                    raise FormatError(f"a rank may be at most {limits.HOSTS}")
            else:
                self.hosts += sum(pattern.size() for pattern in hostlist.patterns(value))
        if self.hosts > limits.HOSTS:
            why = f"the constraint names more than the limit of {limits.HOSTS} hosts"
            raise JobspecError.at(pointer, why)
        return value
