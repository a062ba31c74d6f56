"""Installed by Skerry, for studies with `batch: {type: skerry}`."""

import logging

try:
    from skerry.api.adapters.maestro import SkerryScriptAdapter  # noqa: F401
except Exception as error:  # Maestro imports this file for every study, whatever its type
    logging.getLogger(__name__).warning("Skerry's adapter cannot be loaded: %s", error)
