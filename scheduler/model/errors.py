"""Errors that the store raises and its callers, up to the API, tell apart from others."""

from skerry.jobspec.errors import SkerryError


class StoreError(SkerryError):
    """The database cannot be opened or written. Nothing was changed."""
