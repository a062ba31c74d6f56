"""The log of a daemon or an agent: one line on stderr for each record, as text or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from skerry.api.text import printable

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")

# What a record may carry in `extra`. Nothing else of it is written.
_FIELDS = (
    *("event", "job", "job_name", "user", "queue", "instance", "node", "gpu", "attempt"),
    *("result", "exit_code", "reason", "waited", "ran", "why"),
)
_BARE = re.compile(r"[\w.,:/@\[\]-]+", re.ASCII)


class EscapingFormatter(logging.Formatter):
    """Formats a record as text. A user's text in it must not start a line or act on a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f" {name}={_quoted(str(value))}" for name, value in _fields(record).items())
        return printable(super().formatMessage(record).rstrip() + "".join(fields))

    def formatException(self, ei: Any) -> str:  # noqa: N802
        return "\n".join(f"  {printable(line)}" for line in super().formatException(ei).split("\n"))


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)  # in printable ASCII, whatever the text


def start(log_format: str | None, level: str | None) -> None:
    handler = logging.StreamHandler()
    as_text = EscapingFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if log_format == "json" else as_text)
    ours = logging.getLevelNamesMapping()[(level or "warning").upper()]
    # Below warnings, libraries quote requests, and so tokens and environments.
    logging.basicConfig(handlers=[handler], level=max(ours, logging.WARNING))
    logging.getLogger("skerry").setLevel(ours)
    # Its warnings are about bad requests, with which a stranger could fill the disk.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    logging.captureWarnings(True)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := record.__dict__.get(name)) is not None}


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=False)
