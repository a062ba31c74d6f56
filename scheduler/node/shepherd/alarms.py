"""One part's deadlines, and among them its time limit with the warnings that come before it."""

from collections.abc import Callable, Sequence
from functools import partial

from .linux import now

Action = Callable[[], None]
Warnings = Sequence[tuple[int, float, bool]]  # as in `protocol.Limit`

_START_SECONDS = 300.0  # the least that a job with a time limit may take to start


class Alarms(dict[Action, float]):
    """One part's deadlines, by what is to be done then."""

    __slots__ = ("_wake_by",)

    def __init__(self, wake_by: Callable[[float], None]) -> None:
        self._wake_by = wake_by

    def set(self, action: Action, delay: float) -> None:
        self[action] = now() + delay
        self._wake_by(self[action])

    def set_once(self, action: Action, delay: float) -> None:
        if action not in self:
            self.set(action, delay)

    def postpone(self, delay: float) -> None:
        for action in self:
            self[action] += delay
            self._wake_by(self[action])

    def ring(self, moment: float) -> None:
        for action, deadline in sorted(self.items(), key=lambda alarm: alarm[1]):
            if deadline > moment:
                self._wake_by(deadline)
            elif self.pop(action, None):
                action()


class TimeLimit:
    """Keeps the alarms of a limit that may change. `warn` is told if a signal is the job's own."""

    def __init__(self, alarms: Alarms, expire: Action, warn: Callable[[int, bool], None]) -> None:
        self.seconds = 0.0  # or none
        self.is_set = False
        self._alarms, self._expire, self._warn = alarms, expire, warn
        self._warnings: Warnings = ()
        self._armed: list[tuple[int, Action]] = []  # each warning's signal, with its alarm
        self._since: float | None = None  # when it began to count, plus the time spent frozen
        self._is_starting = False

    def set(self, seconds: float, warnings: Warnings) -> None:
        """Take a limit. A warning that it makes overdue is sent, unless it has had its turn."""
        self.seconds, self._warnings, self.is_set = seconds, warnings, True
        self._arm()

    def count_from(self, moment: float, *, is_starting: bool = False) -> None:
        """Limit the time for which the tasks run, or else the time that they take to start."""
        self._since, self._is_starting = moment, is_starting
        self._arm(is_first=True)

    def postpone(self, seconds: float) -> None:
        """Follow alarms that have been postponed."""
        if self._since is not None:
            self._since += seconds

    def _arm(self, *, is_first: bool = False) -> None:
        if self._since is None:
            return
        alarms, spent = self._alarms, now() - self._since
        alarms.pop(self._expire, None)
        if self.seconds:
            least = _START_SECONDS if self._is_starting else 0
            alarms.set(self._expire, max(self.seconds, least) - spent)
        if self._is_starting:
            return
        past = [signum for signum, alarm in self._armed if not alarms.pop(alarm, None)]
        self._armed.clear()
        for signum, after, is_own in sorted(self._warnings, key=lambda warning: warning[1]):
            self._armed.append((signum, alarm := partial(self._warn, signum, is_own)))
            if signum in past and after <= spent:
                past.remove(signum)
            elif after > 0 or not is_first:  # It would kill a task that has yet to set its handler.
                alarms.set(alarm, after - spent)
