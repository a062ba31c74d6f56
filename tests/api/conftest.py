from tests.api.fixtures import daemon, module_daemon, no_outside_daemon, skerry, start

__all__ = ["daemon", "module_daemon", "no_outside_daemon", "skerry", "start"]
