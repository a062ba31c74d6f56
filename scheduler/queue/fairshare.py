"""Fair order: what each user has used of late."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from math import expm1, log

# What a user holds now counts as if held this much longer, so that starts alternate between users.
_AHEAD_SECONDS = 60.0


@dataclass(slots=True)
class _Account:
    at: float  # of its last change. Reading must not move it: a report may bear an earlier time.
    used: float = 0.0  # in seconds of the whole cluster, as of `at`
    holding: float = 0.0  # a fraction of the cluster


class FairShare:
    """Each user's recent use: the fraction of the cluster that they have held, fading with time.

    With a half-life of 0, all users stand equal.
    """

    def __init__(self, half_life: float = 0.0) -> None:
        self._mean_life = half_life / log(2)
        self._accounts: dict[str, _Account] = {}
        self._usage: dict[str, float] = {}  # a cache, as of the last tick
        self._now = 0.0
        self.epoch = 0  # While it stays the same, nobody's usage falls.

    def copy(self) -> "FairShare":
        twin = copy(self)
        twin._accounts = {user: copy(account) for user, account in self._accounts.items()}
        twin._usage = self._usage.copy()
        return twin

    def tick(self, now: float) -> None:
        if self._mean_life and now != self._now:
            self._usage.clear()
            self.epoch += 1
        self._now = now

    def shift(self, by: float) -> None:
        self.tick(self._now + by)
        for account in self._accounts.values():
            account.at += by

    def change(self, user: str, fraction: float, at: float) -> None:
        """Note that the user holds so much more from that time on."""
        if self._mean_life:
            account = self._accounts.get(user) or self._accounts.setdefault(user, _Account(at))
            if at > account.at:
                account.used, account.at = self._used(account, at), at
            account.holding = max(account.holding + fraction, 0.0)
            self.epoch += fraction < 0 or at != self._now
            self._usage.pop(user, None)

    def refund(self, user: str, fraction: float, seconds: float) -> None:
        """Forget that the user has held so much for so long, up to their last change."""
        if account := self._accounts.get(user):
            charged = fraction * self._mean_life * -expm1(-seconds / self._mean_life)
            account.used = max(account.used - charged, 0.0)
            self.epoch += 1
            self._usage.pop(user, None)

    def usage(self, user: str) -> float:
        """Return the user's recent use as of the last tick. Whoever has less goes first."""
        usage = self._usage.get(user)
        if usage is None:
            account, usage = self._accounts.get(user), 0.0
            if account:
                usage = self._used(account, self._now) + account.holding * _AHEAD_SECONDS
            self._usage[user] = usage
        return usage

    def account_of(self, user: str) -> tuple[float, float] | None:
        """Return the time of the user's last change, and their use until then."""
        account = self._accounts.get(user)
        return (account.at, account.used) if account else None

    def resume(self, accounts: Mapping[str, tuple[float, float]]) -> None:
        """Put back what `account_of` gave. What users hold now stays as it is."""
        for user, (at, used) in accounts.items() if self._mean_life else ():
            account = self._accounts.setdefault(user, _Account(at))
            account.at, account.used = at, used
        self._usage.clear()
        self.epoch += 1

    def _used(self, account: _Account, now: float) -> float:
        faded = -expm1((account.at - now) / self._mean_life) if now > account.at else 0.0
        return account.used + (account.holding * self._mean_life - account.used) * faded
