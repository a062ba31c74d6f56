"""YAML 1.2 to the data that JSON can hold.

Values are built here from the parser's events, so that limits apply while reading and no
scalar changes on the way: whatever is not plainly null, a boolean or a number stays text.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from yaml import events

from skerry.jobspec import limits
from skerry.jobspec.errors import (
    JobspecError,
    SkerryError,
    pointer_to,
    quote,
    repeated_key,
    too_deep,
)

_WORDS = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
# `010` is 8 in YAML 1.1 and 10 in YAML 1.2, so a number with a leading zero stays text.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,19})|0o[0-7]{1,21}|0x[0-9a-fA-F]{1,15}")
_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGGED_TYPES = {
    "null": (type(None),),
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
    "seq": (list,),
    "map": (dict,),
}


class NotYamlError(SkerryError):
    """The text has a YAML syntax error."""


class _Anchored(NamedTuple):
    value: Any
    values: int  # what each use adds to the document
    characters: int


def read(text: str) -> Any:
    if len(text) > limits.YAML_BYTES:
        raise NotYamlError(
            f"the document is larger than YAML's limit of {limits.YAML_BYTES >> 10} KB; use JSON"
        )
    # libyaml compares each directive with all the earlier ones.
    if text.count("%TAG") > limits.NESTING:
        raise NotYamlError(f"the document has more than {limits.NESTING} %TAG directives")
    return _Builder(_events(text)).document()


def _events(text: str) -> Iterator[Any]:
    """Parse with libyaml: a parser in Python takes seconds at the size that we allow."""
    try:
        yield from yaml.parse(text, yaml.CBaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        is_sigil = error.context in ("while scanning an alias", "while scanning an anchor")
        hint = "; if this is text that starts with * or &, quote it" if is_sigil else _hint(text)
        raise NotYamlError(f"not valid YAML: {error.problem}{place}{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:  # The second is for a bad escape in a tag.
        raise NotYamlError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _hint(text: str) -> str:
    """Name a cause that a syntax error hides, such as blanks that look like spaces."""
    if text.lstrip().startswith("```"):
        return "; remove the ``` lines around it"
    match = re.search(r"(?m)^ *\t|\xa0", text)
    if not match:
        return ""
    blank = "a no-break space" if match[0] == "\xa0" else "a tab in its indentation"
    line = text.count("\n", 0, match.start()) + 1
    return f"; line {line} has {blank}, where YAML needs plain spaces"


class _Builder:
    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        documents = [
            self._value(next(self._stream), "", depth=0)
            for event in self._stream
            if isinstance(event, events.DocumentStartEvent)
        ]
        documents = [each for each in documents if each is not None]  # as after a closing ---
        if len(documents) > 1:
            raise JobspecError.at("", f"expected one YAML document, found {len(documents)}")
        if not documents:
            raise JobspecError.at("", "the document is empty")
        return documents[0]

    def _value(self, event: Any, pointer: str, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._alias(str(event.anchor), pointer)
        values, characters = self._values, self._characters
        is_scalar = isinstance(event, events.ScalarEvent)
        self._spend(1, len(event.value) if is_scalar else 0)
        if is_scalar:
            value = _scalar(event)
        elif depth >= limits.NESTING:
            raise too_deep(limits.NESTING)
        elif isinstance(event, events.SequenceStartEvent):
            value = [
                self._value(item, f"{pointer}/{index}", depth + 1)
                for index, item in enumerate(self._until(events.SequenceEndEvent))
            ]
        else:
            value = self._mapping(pointer, depth + 1)
        _check_tag(event.tag, value, pointer)
        if event.anchor:
            cost = self._values - values, self._characters - characters
            self._anchors[event.anchor] = _Anchored(value, *cost)
        return value

    def _mapping(self, pointer: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self._until(events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                why = "a key must be text; put a value that starts with { or [ in quotes"
                raise JobspecError.at(pointer, why)
            key = event.value
            if key in own:
                raise repeated_key(pointer, key)
            self._spend(0, len(key))
            value = self._value(next(self._stream), pointer_to(pointer, key), depth)
            if key == "<<" and not event.style:
                inherited = _merged(value, pointer) | inherited
            else:
                own[key] = value
        return inherited | own

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), end):
            yield event

    def _alias(self, anchor: str, pointer: str) -> Any:
        if anchor not in self._anchors:
            why = f"no anchor is defined for {quote('*' + anchor)}; if it is text, quote it"
            raise JobspecError.at(pointer, why)
        value, values, characters = self._anchors[anchor]
        self._spend(values, characters)
        return value

    def _spend(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > limits.YAML_VALUES or self._characters > limits.DOCUMENT_BYTES:
            raise JobspecError.at(
                "",
                f"with its aliases expanded, the YAML exceeds the limit of {limits.YAML_VALUES} "
                f"values or {limits.DOCUMENT_BYTES >> 20} MB",
            )


def _scalar(event: Any) -> Any:
    text = event.value
    if event.tag in ("!", _TAG_PREFIX + "str") or (event.style and not event.tag):
        return text
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text) and abs(int(text, 0)) < 1 << 63:
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text


def _check_tag(tag: str | None, value: Any, pointer: str) -> None:
    if tag is None or tag == "!":
        return
    if type(value) not in _TAGGED_TYPES.get(tag.removeprefix(_TAG_PREFIX), ()):
        shown = quote(tag.replace(_TAG_PREFIX, "!!"))
        raise JobspecError.at(pointer, f"JSON cannot hold this value with the tag {shown}")


def _merged(sources: Any, pointer: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise JobspecError.at(pointer, "the merge key << takes a mapping or a list of them")
        merged = source | merged
    return merged
