"""The language of `--requires` (RFC 35), as in `host:node[1-4] and not (slow or old)`.

expression = all ("or" all)*            "|" and "||" mean "or"
all        = factor ("and"? factor)*    "&" and "&&" mean "and"
factor     = "not" factor | "(" expression ")" | "-"? term
term       = [operator ":"] value       the operator defaults to "properties"
"""

import re
from typing import Any

from skerry.jobspec import constraint, limits
from skerry.jobspec.errors import FormatError, JobspecError, quote, suggestion

_TOKEN = re.compile(r"""\s*+(&&?|\|\|?|[()-]|(?:[^()|&\s"']|"[^"]*+"|'[^']*+')++|["'])""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_AND = ("&", "&&", "and", "AND")
_OR = ("|", "||", "or", "OR")
_NOT = ("not", "NOT")
_END = ""
_OPERATORS = {
    "properties": "properties",
    "hostlist": "hostlist",
    "hosts": "hostlist",
    "host": "hostlist",
    "ranks": "ranks",
    "rank": "ranks",
}


def parse(text: str) -> dict[str, Any]:
    """Return the constraint as RFC 31 data. Join several expressions with spaces."""
    try:
        data = _Parser(text).whole()
        constraint.parse(data)
    except (FormatError, JobspecError) as error:
        why = error.faults[0].message if isinstance(error, JobspecError) else error
        raise FormatError(f"{quote(text)} is not a constraint: {why}") from None
    return data


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = (match[1] for match in _TOKEN.finditer(text.rstrip()))
        self._next = next(self._tokens, _END)

    def whole(self) -> dict[str, Any]:
        data = self._any(depth=0)
        if self._next != _END:
            raise FormatError("a ) has no (")
        return data

    def _take(self) -> str:
        token, self._next = self._next, next(self._tokens, _END)
        return token

    def _any(self, depth: int) -> dict[str, Any]:
        alternatives = [self._all(depth)]
        while self._next in _OR:
            self._take()
            alternatives.append(self._all(depth))
        return alternatives[0] if len(alternatives) == 1 else {"or": alternatives}

    def _all(self, depth: int) -> dict[str, Any]:
        factors = [self._factor(depth)]
        while self._next not in (_END, ")", *_OR):
            if self._next in _AND:
                self._take()
            factor = self._factor(depth)
            if "properties" in factor and "properties" in factors[-1]:
                factors[-1]["properties"] += factor["properties"]
            else:
                factors.append(factor)
        return factors[0] if len(factors) == 1 else {"and": factors}

    def _factor(self, depth: int) -> dict[str, Any]:
        if depth > limits.NESTING:
            raise FormatError(f"it is nested deeper than the limit of {limits.NESTING}")
        token = self._take()
        if token in _NOT:
            return {"not": [self._factor(depth + 1)]}
        if token == "-":
            return {"not": [_term(self._take())]}
        if token != "(":
            return _term(token)
        inside = self._any(depth + 1)
        if self._take() != ")":
            raise FormatError("a ( is not closed")
        return inside


def _term(token: str) -> dict[str, Any]:
    if token in ("'", '"'):
        raise FormatError(f"a {token} is not closed")
    if token in (_END, "(", ")", "-", *_AND, *_OR, *_NOT):
        found = quote(token) if token else "the end"
        raise FormatError(f"expected a property, host:NAMES or rank:IDS, found {found}")
    unquoted = _QUOTED.sub(lambda match: match[1] or match[2] or "", token)
    name, value = unquoted.split(":", 1) if ":" in unquoted else ("properties", unquoted)
    if name not in _OPERATORS:
        raise FormatError(f"unknown operator {quote(name)}; {suggestion(name, _OPERATORS)}")
    if not value:
        raise FormatError(f"expected a value after {name}:")
    operator = _OPERATORS[name]
    return {operator: value.split(",") if operator == "properties" else [value]}
