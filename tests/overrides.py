"""Runs Skerry with some constants changed, so that a test need not wait or be large."""

import sys
from types import ModuleType
from typing import NamedTuple


class Override(NamedTuple):
    module: ModuleType
    values: dict

    def apply(self):
        vars(self.module).update(self.values)


def override(module, **values):
    """Names new values for a module's constants. A name that the module lacks is an error."""
    missing = values.keys() - vars(module)
    assert not missing, f"{module.__name__} has no {', '.join(missing)}"
    return Override(module, values)


def skerry_with(*overrides):
    """Returns the `skerry` command, with these overrides applied in its process."""
    lines = ["from importlib import import_module", "from skerry.api.cli import main"]
    lines += [f"vars(import_module({o.module.__name__!r})).update({o.values})" for o in overrides]
    return [sys.executable, "-c", "\n".join([*lines, "raise SystemExit(main())"])]
