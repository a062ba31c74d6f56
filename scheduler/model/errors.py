"""Errors that the store and the nodes raise, which the API tells apart from others."""

from skerry.jobspec.errors import SkerryError


class StoreError(SkerryError):
    """The database cannot be opened or written. Nothing was changed."""


class ForeignCursorError(SkerryError):
    """A cursor comes from another store, or from after the backup that this one is."""


class NodeError(SkerryError):
    """The node cannot do that as it now is."""
