"""Plain TCP. A request is all that the client sends before the server next speaks."""

from functools import partial

from faultbox.model.errors import SpecError
from faultbox.model.protocol_rules import Blackhole, Drop, DropReply, Error, Response, Throttle
from faultbox.model.rules import Delay
from faultbox.protocols.conversation import Codec, Wire


class Turns:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._decided = False
        self._losing_reply = False

    def from_client(self, data: bytes) -> None:
        wire = self._wire
        if self._decided or not wire.armed:
            # A client that never pauses for an answer is decided on when a rule arrives.
            self._decided = wire.armed
            wire.to_server(data)
            return
        self._decided = True
        match verdict := wire.decide({}):
            case Drop():
                wire.reset()
            case Delay():
                wire.wait(verdict, partial(wire.to_server, data))
            case Response(body=body):
                self._decided = False
                wire.to_client((body or "").encode())
            case _:
                self._losing_reply |= isinstance(verdict, DropReply)
                wire.to_server(data)

    def from_server(self, data: bytes) -> None:
        self._decided = False
        if self._losing_reply:
            self._wire.reset()
        else:
            self._wire.to_client(data)

    def client_ended(self) -> None:
        pass

    def server_ended(self) -> None:
        pass


def _check_answer(answer: Error | Response) -> None:
    if not isinstance(answer, Response) or not answer.body or answer != Response(body=answer.body):
        raise SpecError("on plain TCP, response() takes body= and nothing else")


CODEC = Codec(
    "tcp",
    matchers=(),
    actions=(Response, Delay, Drop, DropReply, Blackhole, Throttle),
    converse=Turns,
    check_answer=_check_answer,
)
