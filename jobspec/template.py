"""The `{{id}}` tags that output paths and command arguments may hold."""

import re
from collections.abc import Mapping

_ID_FORMS = ("", ".f58", ".f58plain", ".dec", ".hex", ".dothex")

KNOWN_TAGS = frozenset(
    {name + form for name in ("id", "jobid") for form in _ID_FORMS}
    | {"name", "nnodes", "size", "ntasks", "tmpdir"}
    | {"node.id", "node.name", "node.cores", "node.gpus", "node.ncores", "node.ngpus"}
    | {"task.id", "task.rank", "taskid", "task.index", "task.localid"}
)

# A tag with spaces has another name, so that Jinja's `{{ name }}` reaches the command untouched.
_TAG = re.compile(r"\{\{([^{}]*+)\}\}")

# The command line replaces it with each copy's number. `{{cc}}` and `${cc}` are something else.
COPY_NUMBER = re.compile(r"(?<![{$])\{cc\}")


def expand(text: str, values: Mapping[str, str]) -> str:
    """Fill in tags. One that is not in `values` stays, and no value is expanded again."""
    if "{{" not in text:
        return text
    return _TAG.sub(lambda match: values.get(match[1], match[0]), text)


def tags(text: str) -> set[str]:
    return set(_TAG.findall(text))
