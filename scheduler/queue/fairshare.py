"""Each user's recent use: the share of the cluster that they have held, fading with time."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import expm1, log

# What a user holds now counts as if held this much longer, so that starts alternate between users.
_AHEAD_SECONDS = 60.0
_NEGLIGIBLE = 1e-6


@dataclass(slots=True)
class _Account:
    at: float
    used: float = 0.0  # in seconds of the whole cluster, as of `at`
    holding: float = 0.0  # a share of the cluster


class FairShare:
    """With a half-life of 0, all users stand equal."""

    def __init__(self, half_life: float = 0.0) -> None:
        self._mean_life = half_life / log(2)
        self._accounts: dict[str, _Account] = {}
        self._standings: dict[str, float] = {}
        self._now = 0.0

    def tick(self, now: float) -> None:
        self._now = now
        self._standings.clear()

    def shift(self, by: float) -> None:
        self._now += by
        for account in self._accounts.values():
            account.at += by

    def change(self, user: str, share: float, at: float) -> None:
        """The user now holds so much more."""
        if self._mean_life:
            account = self._accounts.get(user) or self._accounts.setdefault(user, _Account(at))
            self._settle(account, at)
            account.holding = max(account.holding + share, 0.0)
            self._standings.pop(user, None)

    def refund(self, user: str, share: float, seconds: float) -> None:
        """Forgets that the user has held so much for so long, up to their last change."""
        if account := self._accounts.get(user):
            charged = share * self._mean_life * -expm1(-seconds / self._mean_life)
            account.used = max(account.used - charged, 0.0)
            self._standings.pop(user, None)

    def standing(self, user: str) -> float:
        """The lower goes first."""
        standing = self._standings.get(user)
        if standing is None:
            standing = 0.0
            if account := self._accounts.get(user):
                self._settle(account, self._now)
                standing = account.used + account.holding * _AHEAD_SECONDS
            self._standings[user] = standing
        return standing

    def snapshot(self, now: float) -> dict[str, tuple[float, float]]:
        for account in self._accounts.values():
            self._settle(account, now)
        accounts = self._accounts.items()
        return {user: (each.at, each.used) for user, each in accounts if each.used > _NEGLIGIBLE}

    def resume(self, snapshot: Mapping[str, tuple[float, float]]) -> None:
        """Before running jobs are taken back."""
        if self._mean_life:
            self._accounts = {user: _Account(*fields) for user, fields in snapshot.items()}

    def _settle(self, account: _Account, now: float) -> None:
        if now > account.at:
            faded = -expm1((account.at - now) / self._mean_life)
            account.used += (account.holding * self._mean_life - account.used) * faded
            account.at = now
