"""What targets share for a whole run, such as a Docker network."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")


class Resources:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._said: set[str] = set()
        self._open: dict[object, Any] = {}
        self._closing = contextlib.ExitStack()

    def get(self, opener: Callable[[], AbstractContextManager[T]]) -> T:
        """Entered when first asked for, and left when the run ends."""
        if opener not in self._open:
            self._open[opener] = self._closing.enter_context(opener())
        found: T = self._open[opener]
        return found

    def notice(self, text: str) -> None:
        """Tells the user, once in a run."""
        if text not in self._said:
            self._said.add(text)
            self._notify(text)

    def close(self) -> None:
        self._closing.close()
