"""Users' tokens. Only their digests are stored, and all are kept in memory, for every request."""

import hashlib
import secrets
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from skerry.scheduler.host.clock import SYSTEM_CLOCK, Clock
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.store.database import Database

USER_TOKEN_PREFIX = "skerry."
_ANY_OF_ITS_USERS = 0  # as the token of a job from before format 3, which did not record it


class Token(NamedTuple):
    """A token that an admin has issued."""

    id: int
    user: User
    role: Role
    label: str | None
    t_created: float
    t_expires: float | None
    confirmed: bool = True  # False from a restore until an admin says so


class Tokens:
    """The table of tokens. `on_revoke` holds what is called when one is revoked."""

    def __init__(self, database: Database, clock: Clock = SYSTEM_CLOCK) -> None:
        self.on_revoke: list[Callable[[], None]] = []
        self._db, self._clock = database, clock
        self._by_digest: dict[bytes, Token] = {}
        self._lapsed: dict[int, str] = {}  # the revoked and the unconfirmed: each one's user
        for row in database.execute("SELECT * FROM tokens ORDER BY id"):
            id, user, is_on = row["id"], User(row["user"], row["uid"]), row["standing"] == "on"
            if not is_on:
                self._lapsed[id] = user.name
            if row["standing"] != "revoked":
                about = Role(row["role"]), row["label"], row["t_created"], row["t_expires"]
                self._by_digest[row["digest"]] = Token(id, user, *about, confirmed=is_on)

    def all(self) -> list[Token]:
        """Return the tokens oldest first, expired and unconfirmed ones included."""
        return list(self._by_digest.values())

    def find(self, secret: str) -> Token | None:
        """Return the token, unless it is unknown, revoked, unconfirmed or expired."""
        token = self._by_digest.get(_digest(secret))
        if token is None or token.id in self._lapsed:
            return None
        return token if token.t_expires is None or token.t_expires > self._clock.wall() else None

    def is_unconfirmed(self, secret: str) -> bool:
        token = self._by_digest.get(_digest(secret))
        return token is not None and not token.confirmed

    def has_lapsed(self, id: int | None, user: str) -> bool:
        """Whether that token of this user's is revoked or unconfirmed. To expire is not enough."""
        return user in self._lapsed.values() if id == _ANY_OF_ITS_USERS else id in self._lapsed

    def create(
        self, user: User, role: Role, label: str | None, lifetime: float | None
    ) -> tuple[Token, str]:
        """Return a new token and its secret, which cannot be had again."""
        secret, now = USER_TOKEN_PREFIX + secrets.token_urlsafe(32), self._clock.wall()
        expires = None if lifetime is None else now + lifetime
        added = self._write(
            "INSERT INTO tokens (digest, user, uid, role, label, t_created, t_expires)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(_digest(secret), *user, role.value, label, now, expires),
        )
        assert added.lastrowid is not None, "SQLite gave the new token no id"
        token = Token(added.lastrowid, user, role, label, now, expires)
        self._by_digest[_digest(secret)] = token
        return token, secret

    def revoke(self, id: int) -> Token | None:
        """Revoke a token. It stops working even if that cannot be stored, and then stays listed."""
        if (digest := self._digest_of(id)) is None:
            return None
        self._lapsed[id] = self._by_digest[digest].user.name
        for notify in self.on_revoke:
            notify()
        self._write("UPDATE tokens SET standing = 'revoked' WHERE id = ?", id)
        return self._by_digest.pop(digest)

    def discard(self, id: int) -> None:
        """Delete a token that has served its purpose. Its jobs lose nothing."""
        if digest := self._digest_of(id):
            self._write("DELETE FROM tokens WHERE id = ?", id)
            del self._by_digest[digest]
            self._lapsed.pop(id, None)

    def confirm(self, id: int) -> Token | None:
        if (digest := self._digest_of(id)) is None:
            return None
        if not self._by_digest[digest].confirmed:
            self._write("UPDATE tokens SET standing = 'on' WHERE id = ?", id)
            self._by_digest[digest] = self._by_digest[digest]._replace(confirmed=True)
            del self._lapsed[id]
        return self._by_digest[digest]

    def _digest_of(self, id: int) -> bytes | None:
        return next((digest for digest, token in self._by_digest.items() if token.id == id), None)

    def _write(self, sql: str, *values: object) -> sqlite3.Cursor:
        return self._db.transact(lambda: self._db.execute(sql, values))


def _digest(secret: str) -> bytes:
    # A secret is 256 random bits, so neither a salt nor a slow hash would add anything.
    return hashlib.sha256(secret.encode()).digest()
