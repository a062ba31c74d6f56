"""Unix accounts: whose a uid is, and whom a user's jobs run as."""

import ctypes
import os
import pwd
import time
from functools import lru_cache

from skerry.jobspec.wording import quote
from skerry.scheduler.model.submission import User
from skerry.scheduler.service.errors import ForbiddenError, InvalidError

# A look-up may go to LDAP, so it is not made for each request; yet a closed account must stop.
_REMEMBERED_SECONDS = 60.0


class _Shadow(ctypes.Structure):
    _fields_ = (
        ("name_and_password", ctypes.c_char_p * 2),
        ("ageing", ctypes.c_long * 5),
        ("closed_from", ctypes.c_long),  # days since 1970; below 1 if there is none
    )


@lru_cache(maxsize=4096)
def _has_expired(name: str, _period: float) -> bool:
    """Whether `usermod --expiredate` has closed the account. Python has dropped `spwd`."""
    look_up = ctypes.CDLL(None).getspnam
    look_up.restype = ctypes.POINTER(_Shadow)
    entry = look_up(os.fsencode(name))
    return bool(entry and 0 < entry.contents.closed_from <= time.time() // 86400)


class Accounts:
    """The machine's Unix accounts, with each name remembered for a minute."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str | None, float]] = {}
        uid = os.geteuid()
        self.own = User(self.name_of(uid) or str(uid), uid)  # a container's uid may have no name
        self.are_separate = uid == 0  # each job runs as its own user

    @property
    def notice(self) -> str | None:
        """The warning that all jobs run as one account, if they do."""
        if self.are_separate:
            return None
        return (
            f"The daemon is not root, so every job runs as its own account, {self.own.name}: "
            f"whoever holds a token that can submit can do all that {self.own.name} can."
        )

    def name_of(self, uid: int) -> str | None:
        name, until = self._names.get(uid, (None, 0.0))
        if time.monotonic() >= until:
            try:
                name = pwd.getpwuid(uid).pw_name
            except KeyError:
                return None
            self._names[uid] = name, time.monotonic() + _REMEMBERED_SECONDS
        return name

    def user_named(self, name: str) -> User:
        """Return the user that a new token for this name stands for."""
        if not self.are_separate:
            return User(name, self.own.uid)
        try:
            uid = pwd.getpwnam(name).pw_uid
        except KeyError:
            raise InvalidError(
                f"jobs run as their users here, and there is no Unix account {quote(name)}"
            ) from None
        self._names.pop(uid, None)
        return User(self.name_of(uid) or name, uid)

    def acting(self, user: User) -> User:
        """Return the user that a stored token stands for now, since accounts can change."""
        if not self.are_separate:
            return user if user.uid == self.own.uid else User(user.name, self.own.uid)
        if self.name_of(user.uid) != user.name:
            raise ForbiddenError(
                f"this token is for {user.name} with uid {user.uid}, and there is no such "
                "account; ask an admin for a new token",
            )
        if _has_expired(user.name, time.monotonic() // _REMEMBERED_SECONDS):
            raise ForbiddenError(f"the Unix account of {user.name} has expired")
        return user
