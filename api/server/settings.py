"""The daemon's options, and how it is reached."""

from dataclasses import dataclass
from pathlib import Path

from skerry.scheduler.options import Options


@dataclass(frozen=True)
class Settings(Options):
    listen: tuple[str, int] = ("127.0.0.1", 8750)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plain_http: bool = False
    open_resources: bool | None = None
    log_level: str | None = None
    log_format: str | None = None
