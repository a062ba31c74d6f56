"""Things that wait their turn. One that is parked is passed over until it is listed again."""

import heapq
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Turn = tuple[int, int]  # the lower goes first
Member = TypeVar("Member", bound=Hashable)


class Turns(Generic[Member]):
    __slots__ = ("_heap", "_listed", "_pushes", "parked")

    def __init__(self) -> None:
        self._heap: list[tuple[Turn, int, Member]] = []  # with stale entries
        self._listed: dict[Member, Turn] = {}
        self._pushes = 0  # breaks ties between a stale entry and a valid one
        self.parked: dict[Member, None] = {}

    def copy(self, twin_of: Callable[[Member], Member] = lambda member: member) -> "Turns[Member]":
        twin: Turns[Member] = Turns()
        for member, turn in self._listed.items():
            twin.list(twin_of(member), turn)
        twin.parked = dict.fromkeys(map(twin_of, self.parked))
        return twin

    def first(self) -> tuple[Turn, Member] | None:
        while self._heap:
            turn, _, member = self._heap[0]
            if self._listed.get(member) == turn:
                return turn, member
            heapq.heappop(self._heap)
        return None

    def list(self, member: Member, turn: Turn) -> None:
        if self._listed.get(member) != turn:
            self._listed[member] = turn
            self._pushes += 1
            heapq.heappush(self._heap, (turn, self._pushes, member))

    def park(self, member: Member) -> None:
        self._listed.pop(member, None)
        self.parked[member] = None

    def drop(self, member: Member) -> None:
        self._listed.pop(member, None)
        self.parked.pop(member, None)
