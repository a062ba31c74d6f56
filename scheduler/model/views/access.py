"""Replies about users and their tokens."""

from enum import StrEnum

from typing_extensions import TypedDict


class Role(StrEnum):
    """What a token allows."""

    ADMIN = "admin"
    USER = "user"
    READ_ONLY = "read-only"


class CallerView(TypedDict):
    """Who is asking."""

    user: str
    uid: int
    """The one that their jobs run as."""
    role: Role


class TokenView(TypedDict):
    """A token that an admin has issued, without its secret."""

    id: int
    user: str
    role: Role
    label: str | None
    t_created: float
    """Seconds since 1970."""
    t_expires: float | None
    confirmed: bool
    """False if it is off, since a backup was restored."""


class NewTokenView(TokenView):
    """A new token, with its secret."""

    token: str
    """The secret, which is never shown again."""
    warnings: list[str]


class TokensView(TypedDict):
    """The tokens that are not revoked, oldest first."""

    tokens: list[TokenView]
