"""Users' tokens. Only their digests are stored, and all are kept in memory, for every request."""

import hashlib
import secrets
import sqlite3
import time
from enum import StrEnum
from typing import NamedTuple

from skerry.scheduler.store.database import transaction
from skerry.scheduler.submission import User

USER_TOKEN_PREFIX = "skerry."


class Role(StrEnum):
    ADMIN = "admin"
    USER = "user"
    READ_ONLY = "read-only"


class Token(NamedTuple):
    id: int
    user: User
    role: Role
    label: str | None
    t_created: float
    t_expires: float | None


class Tokens:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._by_digest = {
            row["digest"]: Token(
                row["id"],
                User(row["user"], row["uid"]),
                Role(row["role"]),
                *(row[column] for column in ("label", "t_created", "t_expires")),
            )
            for row in database.execute("SELECT * FROM tokens ORDER BY id")
        }

    def all(self) -> list[Token]:
        """Oldest first, expired ones included."""
        return list(self._by_digest.values())

    def find(self, secret: str) -> Token | None:
        """The token, unless it is unknown, revoked or expired."""
        token = self._by_digest.get(_digest(secret))
        if token and token.t_expires is not None and token.t_expires <= time.time():
            return None
        return token

    def create(
        self, user: User, role: Role, label: str | None, lifetime: float | None
    ) -> tuple[Token, str]:
        """The token and its secret, which cannot be had again."""
        secret, now = USER_TOKEN_PREFIX + secrets.token_urlsafe(32), time.time()
        expires = None if lifetime is None else now + lifetime
        with transaction(self._db):
            added = self._db.execute(
                "INSERT INTO tokens (digest, user, uid, role, label, t_created, t_expires)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                (_digest(secret), *user, role.value, label, now, expires),
            )
        assert added.lastrowid is not None, "SQLite gave the new token no id"
        token = Token(added.lastrowid, user, role, label, now, expires)
        self._by_digest[_digest(secret)] = token
        return token, secret

    def revoke(self, id: int) -> Token | None:
        for digest, token in self._by_digest.items():
            if token.id == id:
                with transaction(self._db):
                    self._db.execute("DELETE FROM tokens WHERE id = ?", (id,))
                return self._by_digest.pop(digest)
        return None


def _digest(secret: str) -> bytes:
    # A secret is 256 random bits, so neither a salt nor a slow hash would add anything.
    return hashlib.sha256(secret.encode()).digest()
