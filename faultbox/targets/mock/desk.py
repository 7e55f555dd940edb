"""What the servers of every protocol share: getting an answer, and recording a request."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from faultbox.model.mocks import Answer, Mock, Response
from faultbox.model.services import Interface
from faultbox.trace.log import EventLog

LARGEST_REQUEST = 16 << 20
_LONGEST_FIELD = 1024

Converse = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Desk(msgspec.Struct, frozen=True):
    """One interface of a mock, for one test."""

    mock: Mock
    interface: Interface
    events: EventLog
    post: Callable[..., Future[Any]]

    async def resolve(self, answer: Answer, request: dict[str, Any]) -> Response | None:
        """None when the test has ended, perhaps by an error in this very function."""
        if isinstance(answer, Response):
            return answer
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        # Not wrap_future: what ends a test is raised on the spec's thread, and must stay there.
        future: Future[Response] = self.post(answer, request, self.interface.protocol)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
        await done.wait()
        return None if future.cancelled() or future.exception() else future.result()

    def record(self, **fields: str) -> None:
        """Call it before answering, so that whoever has the answer finds the event."""
        interface = self.interface
        about = {"interface": interface.name, "protocol": interface.protocol}
        for name, value in fields.items():
            if value:
                about[name] = value[:_LONGEST_FIELD] + "..." * (len(value) > _LONGEST_FIELD)
        self.events.emit("mock", interface.service, about, event_type=f"mock.{interface.protocol}")


def as_text(data: bytes) -> str:
    return data.decode(errors="replace")
