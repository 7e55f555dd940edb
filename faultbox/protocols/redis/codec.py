"""Redis through the proxy: finds each command, asks for a verdict, and forwards it or not."""

import sys
from functools import partial

from faultbox.model.protocol_rules import Drop, Error, Response
from faultbox.model.rules import Delay
from faultbox.protocols.conversation import EVERY_ACTION, Codec, Verdict, Wire
from faultbox.protocols.redis.answers import check_answer
from faultbox.protocols.redis.commands import clue, describe, may_have_late_keys, pattern
from faultbox.protocols.redis.framing import NotRespError, short_commands, step_over
from faultbox.protocols.redis.ledger import Ledger
from faultbox.protocols.redis.requests import CommandReader
from faultbox.protocols.redis.session import NOTABLE, Session

_SHORT_COMMANDS = short_commands(except_for=NOTABLE)
_LINES_IN = {f"*{words}": 2 * words + 2 for words in range(10)}
_MOST_HELD = 16 * 2**20
_NOT_RESP = "it does not carry RESP that can be followed (TLS?)"


class RedisConversation:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._ledger = Ledger(wire)
        self._session = Session(self._ledger)
        # The command that is under way, its bytes while it has no verdict, and then the verdict.
        self._reader: CommandReader | None = None
        self._held = bytearray()
        self._is_decided = False
        self._verdict: Verdict | None = None

    def from_client(self, data: bytes) -> None:
        session = self._session
        out: list[bytes] = []
        at = 0
        pass_short_commands = self._count_short_commands
        if self._wire.armed and self._wire.may_match(data):
            pass_short_commands = self._decide_short_commands
        try:
            while at < len(data) and not (session.is_over or session.lost_track):
                if not self._reader and not session.is_muted:
                    start, at = at, pass_short_commands(data, at)
                    out.append(data[start:at])
                if at < len(data):
                    at = self._read_command(data, at, out)
                if self._verdict and isinstance(self._verdict, Delay):
                    self._wire.wait(self._verdict, partial(self._resume, data[at:]))
                    break
        except NotRespError:
            session.lost_track = _NOT_RESP
        if session.lost_track and not session.is_over:
            out += (self._take_held(), data[at:])
        self._forward(out)
        self._ledger.settle()
        if session.lost_track:
            self._give_up_when_settled()

    def from_server(self, data: bytes) -> None:
        try:
            self._ledger.from_server(data)
        except NotRespError:
            self._session.lost_track = _NOT_RESP
            self.client_ended()
            self._wire.give_up(_NOT_RESP)
        else:
            if self._session.lost_track:
                self._give_up_when_settled()

    def client_ended(self) -> None:
        self._forward([self._take_held()])

    def server_ended(self) -> None:
        self._ledger.release()

    def _count_short_commands(self, data: bytes, at: int) -> int:
        """Steps over the commands that need nothing done, which is nearly all of them."""
        count, at = step_over(_SHORT_COMMANDS, data, at, sys.maxsize)
        if self._wire.armed:
            self._wire.count_unmatched(count)
        self._session.ordinary(count)
        return at

    def _decide_short_commands(self, data: bytes, at: int) -> int:
        """The same, up to the first that has a verdict."""
        count, decide = 0, self._wire.decide
        for found in _SHORT_COMMANDS.finditer(data, at):
            if found.lastindex:
                break
            lines = found[0].decode("utf-8", "surrogateescape").split("\r\n")
            if len(lines) != _LINES_IN[lines[0]]:
                break  # A word has a line end in it.
            if verdict := decide(describe(lines[2::2])):
                self._verdict, self._is_decided = verdict, True
                break
            count += 1
            at = found.end()
        self._session.ordinary(count)
        return at

    def _read_command(self, data: bytes, at: int, out: list[bytes]) -> int:
        if not self._reader:
            self._is_decided |= not self._wire.armed
            self._reader = CommandReader(keep_words=not self._is_decided)
        end = self._reader.read(data, at)
        self._held += data[at:end]
        if not self._is_decided:
            self._decide(self._reader)
        if self._is_decided and not isinstance(self._verdict, Delay):
            self._carry_out(self._reader, out)
        return end

    def _decide(self, reader: CommandReader) -> None:
        """As soon as the keys are known, so that a big value is never held."""
        if reader.is_done or (reader.words_begun > 2 and not may_have_late_keys(reader.name)):
            if reader.size and self._wire.armed:
                self._verdict = self._wire.decide(describe(reader.words))
            self._is_decided, reader.keep_words = True, False
        elif len(self._held) > _MOST_HELD:
            self._session.lost_track = "a command's keys were not all within its first 16 MiB"

    def _carry_out(self, reader: CommandReader, out: list[bytes]) -> None:
        held = self._take_held()
        if not isinstance(self._verdict, Error | Response | Drop):
            out.append(held)
        if reader.is_done:
            out.append(self._session.command(reader.words[:3], reader.size, self._verdict))
            self._reader, self._verdict, self._is_decided = None, None, False

    def _resume(self, rest: bytes) -> None:
        out: list[bytes] = []
        self._verdict = None
        if self._reader and not self._session.lost_track:
            self._carry_out(self._reader, out)
        self._forward(out)
        self.from_client(rest)

    def _take_held(self) -> bytes:
        held = bytes(self._held)
        self._held.clear()
        return held

    def _forward(self, out: list[bytes]) -> None:
        if data := b"".join(out):
            self._wire.to_server(data)

    def _give_up_when_settled(self) -> None:
        """Faults that have already fired must still reach the client."""
        if not self._ledger.has_alterations and not self._session.is_over:
            self._wire.give_up(self._session.lost_track)


CODEC = Codec(
    "redis",
    matchers=("command", "key"),
    actions=EVERY_ACTION,
    converse=RedisConversation,
    pattern=pattern,
    clue=clue,
    check_answer=check_answer,
)
