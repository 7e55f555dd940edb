"""The client's half: each run of a statement is a request, and so is the login."""

import struct
from functools import partial

from faultbox.model.protocol_rules import Drop, DropReply, Error
from faultbox.model.rules import Delay
from faultbox.protocols.conversation import Verdict, Wire
from faultbox.protocols.postgres import sql
from faultbox.protocols.postgres.messages import FAILING, FLUSH, HEADER, ROLLBACK, is_fatal
from faultbox.protocols.postgres.prepared import Prepared
from faultbox.protocols.postgres.replies import Awaited, Replies

# Of a longer message only this much is held and matched, and the rest is streamed.
LONGEST_HELD = 1024 * 1024
_KINDS = b"BCDEFHPQSXcdfp"
_READ = b"BCEPQ"
_OPENING = struct.Struct("!ii")
_LONGEST_OPENING = 10_004
_CANCEL, _SSL, _GSS = 80877102, 80877103, 80877104


class PostgresConversation:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._prepared = Prepared()
        self._replies = Replies(wire, self._give_up)
        self._held = bytearray()
        self._out: list[bytes] = []
        # What is left of the current message, and whether the server gets it.
        self._left = 0
        self._passing = True
        self._logged_in = False
        self._waiting = False
        self._stopped = False

    def from_client(self, data: bytes) -> None:
        if not self._stopped:
            self._held += data
            self._advance()

    def from_server(self, data: bytes) -> None:
        if not self._replies.closed:
            self._replies.feed(data)

    def client_ended(self) -> None:
        if not self._stopped:
            self._out.append(self._take(len(self._held)))
            self._flush()

    def server_ended(self) -> None:
        if not self._replies.closed:
            self._replies.release()

    def _advance(self) -> None:
        while self._held and not self._waiting and not self._stopped:
            if self._left:
                part = self._take(self._left)
                self._left -= len(part)
                if self._passing:
                    self._out.append(part)
            elif not (self._read_message() if self._logged_in else self._read_opening()):
                break
        self._flush()

    def _read_opening(self) -> bool:
        if len(self._held) < _OPENING.size:
            return False
        length, code = _OPENING.unpack_from(self._held)
        known = code >> 16 == 3 or code in (_CANCEL, _SSL, _GSS)
        if not known or not _OPENING.size <= length <= _LONGEST_OPENING:
            self._give_up("it is encrypted, or not version 3 of PostgreSQL's protocol")
            return False
        if len(self._held) < length:
            return False
        packet = self._take(length)
        if code >> 16 != 3:
            self._replies.negotiations += code != _CANCEL
            self._out.append(packet)
            return True
        self._logged_in = True
        words = packet[_OPENING.size :].decode(errors="replace").split("\0")
        user = dict(zip(words[::2], words[1::2], strict=False)).get("user", "")
        request = {"command": "connect", "login": user}
        verdict = self._wire.decide(request) if self._wire.armed else None
        if isinstance(verdict, Error):
            self._end(verdict)
        else:
            # Like a simple query, a login is answered by ReadyForQuery.
            self._apply(verdict, b"Q", packet, b"")
        return True

    def _read_message(self) -> bool:
        if len(self._held) < HEADER.size:
            return False
        kind, length = HEADER.unpack_from(self._held)
        if length < 4 or kind not in _KINDS:
            self._give_up("the client does not speak PostgreSQL's protocol")
            return False
        needed = min(length + 1, LONGEST_HELD) if kind in _READ else HEADER.size
        if len(self._held) < needed:
            return False
        head = self._take(needed)
        self._left, self._passing = length + 1 - needed, True
        text = self._prepared.follow(kind, head[HEADER.size :]) if kind in _READ else None
        if text is not None and self._wire.armed:
            self._apply(self._wire.decide(self._prepared.request(text)), kind, head, text)
        else:
            self._send(kind, head)
        return True

    def _apply(self, verdict: Verdict | None, kind: bytes, head: bytes, text: bytes) -> None:
        match verdict:
            case Delay():
                self._waiting = True
                self._flush()
                self._wire.wait(verdict, partial(self._resume, kind, head))
            case Error() if not is_fatal(verdict):
                self._fail(kind, verdict, text)
            case Error() | Drop():
                self._end(verdict)
            case DropReply():
                self._send(kind, head, Awaited(kind, verdict))
            case _:
                self._send(kind, head)

    def _fail(self, kind: bytes, error: Error, text: bytes) -> None:
        """The server itself fails, so both sides agree on what is aborted and what is skipped."""
        self._passing = False
        statements = sql.statements(text.decode(errors="replace"))
        if statements and sql.ends_transaction(statements[0]):
            # A COMMIT that fails still ends its transaction.
            for each in ROLLBACK[kind]:
                self._send(each[:1], each, Awaited(each[:1], hidden=True))
        self._send(kind, FAILING[kind], Awaited(kind, error))

    def _end(self, verdict: Error | Drop) -> None:
        self._stopped = True
        if not self._replies.is_idle:
            # The Sync that would have made the server send its earlier answers will not come.
            self._out.append(FLUSH)
        self._flush()
        self._replies.end_with(verdict)

    def _resume(self, kind: bytes, head: bytes) -> None:
        self._waiting = False
        if self._stopped:
            self._wire.to_server(head + self._take(len(self._held)))
        else:
            self._send(kind, head)
            self._advance()

    def _give_up(self, why: str) -> None:
        if not self._waiting:
            self.client_ended()
        self._stopped = True
        self._replies.release()
        self._wire.give_up(why)

    def _send(self, kind: bytes, data: bytes, awaited: Awaited | None = None) -> None:
        self._out.append(data)
        self._replies.expect(kind, awaited)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._held[:size])
        del self._held[:size]
        return taken

    def _flush(self) -> None:
        data, self._out = b"".join(self._out), []
        if data:
            self._wire.to_server(data)
