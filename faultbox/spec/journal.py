"""What a module has asked of Python and been told, which can lead another to the same state."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from faultbox.model.errors import SpecError


class Entry(NamedTuple):
    request: tuple[str, list[Any], list[Any]]
    reply: list[Any]


class Journal:
    def __init__(self, keeps: bool) -> None:
        """Only a spec that has parallel() or a predicate `keeps` one."""
        self.entries: list[Entry] = []
        # The small programs that were run in the module, each with its argument.
        self.programs: list[tuple[str, object]] = []
        self._keeps = keeps
        self._to_replay: deque[Entry] = deque()

    def add(self, entry: Entry) -> None:
        if self._keeps:
            self.entries.append(entry)

    def replay_next(self, entries: Iterable[Entry]) -> None:
        self._to_replay.extend(entries)

    def rewind(self, builtin: str) -> list[tuple[str, object]]:
        """Sets up a replay of all before the builtin's last call, and returns the programs."""
        while self.entries.pop().request[0] != builtin:
            pass
        self._to_replay, self.entries = deque(self.entries), []
        return self.programs

    def replayed(self, request: tuple[str, list[Any], list[Any]]) -> list[Any] | None:
        """The recorded reply, while there are any left."""
        if not self._to_replay:
            return None
        entry = self._to_replay.popleft()
        if entry.request != request:
            raise SpecError(
                "a branch of parallel() depends on something that another branch changes",
                "Branches do not see each other's changes: return values, and combine them after.",
            )
        return entry.reply
