"""Whom a token or a uid stands for, and the tokens that an admin hands out.

Identifying a caller is on the path of every request, so it works from memory, but for one row
that a job's token needs.
"""

import asyncio
import ctypes
import os
import pwd
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from skerry.jobspec.errors import SkerryError, quote
from skerry.scheduler.daemon.job_tokens import JOB_TOKEN_PREFIX, JobTokens
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views import access as views
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service import errors
from skerry.scheduler.service.permissions import CONFINED, Caller
from skerry.scheduler.store.health import StoreHealth
from skerry.scheduler.store.tokens import USER_TOKEN_PREFIX, Token, Tokens

TOKEN_PREFIXES = JOB_TOKEN_PREFIX, USER_TOKEN_PREFIX

_INVALID = "this token is not valid here: it is unknown, revoked or expired, or its job has ended"
_UNCONFIRMED = (
    "this token is off: the daemon's state was restored from a backup, and the token may have been "
    "revoked since; an admin can turn it on with `skerry token confirm`"
)
_ROOT_NOTICE = "Jobs of this token run as root, so its holder can do anything on this machine."
# A look-up may go to LDAP, so it is not made for each request; yet a closed account must stop.
_REMEMBERED_SECONDS = 60.0
_LOOK_SECONDS, _MOST_LOOKS = 0.005, 6000  # A successor's start takes a few; its node may stall.


class _Shadow(ctypes.Structure):
    _fields_ = (
        ("name_and_password", ctypes.c_char_p * 2),
        ("ageing", ctypes.c_long * 5),
        ("closed_from", ctypes.c_long),  # days since 1970; below 1 if there is none
    )


@lru_cache(maxsize=4096)
def _has_expired(name: str, _period: float) -> bool:
    """Return whether `usermod --expiredate` has closed the account. Python has dropped `spwd`."""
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
            message = f"jobs run as their users here, and there is no Unix account {quote(name)}"
            raise errors.InvalidError(message) from None
        self._names.pop(uid, None)
        return User(self.name_of(uid) or name, uid)

    def acting(self, user: User) -> User:
        """Return the user that a stored token stands for now, since accounts can change."""
        if not self.are_separate:
            return user if user.uid == self.own.uid else User(user.name, self.own.uid)
        if self.name_of(user.uid) != user.name:
            raise errors.ForbiddenError(
                f"this token is for {user.name} with uid {user.uid}, and there is no such "
                "account; ask an admin for a new token"
            )
        if _has_expired(user.name, time.monotonic() // _REMEMBERED_SECONDS):
            raise errors.ForbiddenError(f"the Unix account of {user.name} has expired")
        return user


class AccessService:
    """Identifies callers, and issues and revokes tokens."""

    def __init__(self, tokens: Tokens, job_tokens: JobTokens, health: StoreHealth) -> None:
        self.accounts = Accounts()
        self.owner = Caller(self.accounts.own, Role.ADMIN)  # the account that runs the daemon
        self._tokens, self._job_tokens, self._health = tokens, job_tokens, health

    def check_peer(self, uid: int) -> None:
        """Raise ForbiddenError if this uid may not use the Unix socket, with a token or not."""
        if uid != self.owner.user.uid and not self.accounts.are_separate:
            raise errors.ForbiddenError(f"this socket serves only {self.owner.user.name}")

    def identify_peer(self, uid: int) -> Caller:
        """Return the caller that a process on the Unix socket stands for."""
        if uid == self.owner.user.uid:
            return self.owner
        if name := self.accounts.name_of(uid):
            return Caller(User(name, uid), Role.USER)
        raise errors.ForbiddenError(f"uid {uid} has no account here, so no job can run as it")

    async def await_start(self, secret: str) -> bool:
        """Wait for the start of a job that has called sooner. Return whether it was such a job."""
        was_early = self._job_tokens.is_early(secret)
        for _ in range(_MOST_LOOKS):
            if not self._job_tokens.is_early(secret):
                break
            await asyncio.sleep(_LOOK_SECONDS)
        return was_early

    def identify_token(self, secret: str) -> Caller:
        """Return the caller that an issued token, or a running job's token, stands for."""
        if secret.startswith(JOB_TOKEN_PREFIX):
            if job := self._job_tokens.holder(secret):
                user = User(job.attributes.user, job.uid)
                instance = job.id if job.attributes.nested else job.attributes.parent
                origin = self._job_tokens.origin_of(job.id)
                return Caller(user, Role.USER, instance, job.id, job.attempt, origin)
        elif token := self._tokens.find(secret):
            user = self.accounts.acting(token.user)
            return Caller(user, token.role, token=token.id, t_expires=token.t_expires)
        elif self._tokens.is_unconfirmed(secret):
            raise errors.UnauthenticatedError(_UNCONFIRMED)
        raise errors.UnauthenticatedError(_INVALID)

    def on_revoke(self, callback: Callable[[], None]) -> None:
        self._tokens.on_revoke.append(callback)

    def why_revoked(self, caller: Caller) -> SkerryError | None:
        """Return the error that ends a request under way, if its token has been revoked since."""
        if not self._tokens.has_lapsed(caller.token, caller.user.name):
            return None
        if not caller.job:
            return errors.UnauthenticatedError(_INVALID)
        return errors.ForbiddenError(CONFINED) if caller.has_left_instance else None

    def whoami(self, caller: Caller) -> views.CallerView:
        return {"user": caller.user.name, "uid": caller.user.uid, "role": caller.role}

    def create_token(
        self, caller: Caller, name: str, role: Role, label: str | None, lifetime: float | None
    ) -> views.NewTokenView:
        caller.require_admin("create a token")
        self._health.check_place()
        user = self.accounts.user_named(name)
        token, secret = self._tokens.create(user, role, label, lifetime)
        runs_as_root = user.uid == 0 and role is not Role.READ_ONLY
        notice = _ROOT_NOTICE if runs_as_root else self.accounts.notice
        return {**_view(token), "token": secret, "warnings": [notice] if notice else []}

    def list_tokens(self, caller: Caller) -> views.TokensView:
        caller.require_admin("list tokens")
        return {"tokens": [_view(token) for token in self._tokens.all()]}

    def revoke_token(self, caller: Caller, id: int) -> views.TokenView:
        caller.require_admin("revoke a token")
        try:
            token = self._tokens.revoke(id)
            self._health.check_place()
        except StoreError as error:
            message = f"{error}; the token is refused, but may work after a restart"
            raise StoreError(message) from None
        return _view(token)

    def confirm_token(self, caller: Caller, id: int) -> views.TokenView:
        caller.require_admin("confirm a token")
        self._health.check_place()
        return _view(self._tokens.confirm(id))

    @contextmanager
    def temporary_token(self, label: str) -> Iterator[str]:
        """Yield the secret of a plain user's token for the owner, and discard it afterwards."""
        for earlier in self._tokens.all():
            if earlier.label == label:  # of a daemon that was killed
                self._tokens.discard(earlier.id)
        token, secret = self._tokens.create(self.owner.user, Role.USER, label, None)
        try:
            yield secret
        finally:
            self._tokens.discard(token.id)


def _view(token: Token | None) -> views.TokenView:
    if token is None:
        raise errors.NotFoundError("there is no token with this id; `skerry token list` shows them")
    return {
        "id": token.id,
        "user": token.user.name,
        "role": token.role,
        "label": token.label,
        "t_created": token.t_created,
        "t_expires": token.t_expires,
        "confirmed": token.confirmed,
    }
