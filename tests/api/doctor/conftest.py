from tests.api.cli.conftest import no_outside_daemon, skerry
from tests.api.monitoring.conftest import daemon, shared_daemon

__all__ = ["daemon", "no_outside_daemon", "shared_daemon", "skerry"]
