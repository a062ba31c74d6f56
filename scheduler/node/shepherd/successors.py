"""The parts that wait for another's grant, each behind its predecessor.

A successor is *ready* once its predecessor has ended well and soon. In every other case it is given
back to the daemon, and so are all behind it. No record is kept of one that has not begun.
"""

import math
from collections.abc import Callable

from .linux import now
from .protocol import PATIENCE, Follow, Key, Returned


class Successors:
    """Decides which successors may begin, and gives the others back through `post`."""

    def __init__(self, post: Callable[[Returned], None], clock: Callable[[], float] = now) -> None:
        self.waiting: dict[Key, Follow] = {}  # in the order of their deadlines
        self.ready: list[Follow] = []  # of those
        self._post, self._now = post, clock
        self._behind: dict[Key, Follow] = {}  # the same, by predecessor
        # For each part that has begun of late, until when a successor may. The soonest is first.
        self._open_until: dict[Key, float] = {}
        self._ended: set[Key] = set()  # of those

    @property
    def next_due(self) -> float:
        """When `expire` next has a successor to give back, at the earliest."""
        if not self.waiting:
            return math.inf
        first = next(iter(self.waiting.values()))
        return min(first.until, next(iter(self._open_until.values()), math.inf))

    def follows(self, key: Key) -> bool:
        """Return whether a successor waits behind that part."""
        return key in self._behind

    def add(self, follow: Follow, *, is_queued: bool) -> None:
        """Take in a successor. `is_queued` says that its predecessor is about to start."""
        after = follow.after
        if after in self._behind or not (
            is_queued or after in self.waiting or after in self._open_until
        ):
            self._post(Returned(follow.key, follow.until))
            return
        self.waiting[follow.key] = self._behind[after] = follow
        if after in self._ended:
            self.ready.append(follow)

    def is_in_time(self, follow: Follow) -> bool:
        return self._now() < min(follow.until, self._open_until.get(follow.after, 0))

    def take(self, follow: Follow) -> None:
        """Remove a successor that begins."""
        del self.waiting[follow.key], self._behind[follow.after]
        self.close(follow.after)

    def note_begin(self, key: Key) -> None:
        self._open_until[key] = self._now() + PATIENCE

    def note_end(self, key: Key, *, is_well: bool) -> None:
        if not (is_well and key in self._open_until):
            self.close(key)
            return
        self._ended.add(key)
        if follow := self._behind.get(key):
            self.ready.append(follow)

    def close(self, key: Key) -> None:
        """Let nothing follow that part."""
        self._open_until.pop(key, None)
        self._ended.discard(key)
        if follow := self._behind.get(key):
            self.give_back(follow.key)

    def give_back(self, key: Key) -> None:
        """Give back that successor, if it waits, and all behind it."""
        follow = self.waiting.get(key)
        if follow in self.ready:
            self.ready.remove(follow)
        while follow:
            del self.waiting[follow.key], self._behind[follow.after]
            self._post(Returned(follow.key, follow.until))
            follow = self._behind.get(follow.key)

    def expire(self, moment: float) -> None:
        while self.waiting and (first := next(iter(self.waiting.values()))).until <= moment:
            self.give_back(first.key)
        while self._open_until:
            key, until = next(iter(self._open_until.items()))
            if until > moment:
                break
            self.close(key)

    def clear(self) -> None:
        """Drop them all in silence. Whoever asks for one is told that it never began."""
        self.waiting.clear()
        self.ready.clear()
        self._behind.clear()
