"""What a part's last report says of its tasks."""

_NAMED = 5


class Outcome:
    def __init__(self) -> None:
        self.status: int | None = None  # the greatest wait status so far
        self.notes: list[str] = []
        self._is_settled = False

    def add_exit(self, status: int) -> None:
        if not self._is_settled:
            self.status = max(status, self.status or 0)

    def settle(self, status: int) -> None:
        """A culprit's status stands, however the other tasks are killed."""
        self.status, self._is_settled = status, True

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def note_leftovers(self, names: list[str]) -> None:
        """They may have been its work, for which a script forgot to wait."""
        if distinct := sorted(set(names)):
            listed = ", ".join(distinct[:_NAMED]) + ", ..." * (len(distinct) > _NAMED)
            self.note(f"what its tasks left running in the background was killed: {listed}")
