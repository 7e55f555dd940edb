"""What a protocol gives the proxy. It owns no socket: bytes come in, and calls go to a `Wire`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.protocol_rules import (
    Blackhole,
    Drop,
    DropReply,
    Error,
    ProtocolRule,
    Response,
    Throttle,
)
from faultbox.model.rules import Delay
from faultbox.model.wildcards import glob_expression

# What matchers look at. Of several values, such as a command's keys, any one may match.
Request = Mapping[str, str | Sequence[str]]
# A blackhole on a request arrives as a delay that only disarming ends.
Verdict = Error | Response | Delay | Drop | DropReply


class Wire(Protocol):
    """One proxied connection, as its conversation sees it."""

    # Whether `decide` can say anything now. It changes only between calls into the conversation.
    armed: bool

    def decide(self, request: Request) -> Verdict | None:
        """Call it once for each request, in order, before any of its bytes is forwarded."""

    def may_match(self, data: bytes) -> bool:
        """False when, going by `Codec.clue`, `decide` would let every request in `data` pass."""

    def count_unmatched(self, count: int) -> None:
        """Takes the place of `decide` for requests that `may_match` ruled out."""

    def to_server(self, data: bytes) -> None: ...

    def to_client(self, data: bytes) -> None: ...

    def wait(self, delay: Delay, then: Callable[[], None]) -> None:
        """Nothing more comes from the client until `then` has been called, later."""

    def reset(self) -> None:
        """Resets both sides, once what was sent has left. Nothing more is delivered."""

    def hang_up(self) -> None:
        """Like `reset`, with an orderly close."""

    def give_up(self, why: str) -> None:
        """For bytes that cannot be followed, after forwarding all that was held back.

        The rest passes through without the conversation, and rules that miss it say `why`.
        """


class Conversation(Protocol):
    """With no verdict, every byte is forwarded unchanged, and promptly."""

    def from_client(self, data: bytes) -> None: ...

    def from_server(self, data: bytes) -> None: ...

    def client_ended(self) -> None:
        """The client has sent all that it will. Forward what is held back; the end follows."""

    def server_ended(self) -> None: ...


def glob_pattern(name: str, glob: str) -> re.Pattern[str]:
    """Methods and commands ignore case."""
    flags = re.DOTALL | (re.IGNORECASE * (name in ("method", "command")))
    return re.compile(glob_expression(glob), flags)


class Codec(msgspec.Struct, frozen=True):
    """Each protocol's package has a module `codec` with one of these, called CODEC."""

    protocol: str
    matchers: tuple[str, ...]
    actions: tuple[type, ...]
    # None for a protocol of datagrams.
    converse: Callable[[Wire], Conversation] | None
    # Turns a matcher's glob into what must match a request's whole value.
    pattern: Callable[[str, str], re.Pattern[str]] = glob_pattern
    # Turns it into bytes, in lower case, that every request which matches it has in it.
    clue: Callable[[str, str], bytes] = lambda name, glob: b""
    # Raises SpecError for an answer that the protocol cannot give, or a keyword that it ignores.
    check_answer: Callable[[Error | Response], None] = lambda answer: None

    def check(self, rule: ProtocolRule) -> None:
        action = rule.action
        if not isinstance(action, self.actions):
            raise SpecError(f'{action.kind}() does not apply to the protocol "{self.protocol}"')
        for name, glob in rule.matchers:
            if name not in self.matchers:
                raise SpecError(
                    f'{name}= matches nothing in the protocol "{self.protocol}"',
                    did_you_mean(name, self.matchers) or "Its rules take no matchers.",
                )
            self.pattern(name, glob)
        if isinstance(action, Throttle) and rule.matchers:
            raise SpecError("throttle() slows whole connections, and takes no matchers")
        if isinstance(action, Error | Response):
            self.check_answer(action)


EVERY_ACTION = (Error, Response, Delay, Drop, DropReply, Blackhole, Throttle)
