"""What a rule may say about PostgreSQL."""

import re

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.protocol_rules import DropReply, Error, ProtocolRule, Response
from faultbox.protocols.conversation import EVERY_ACTION, Codec, glob_pattern
from faultbox.protocols.postgres.conversation import PostgresConversation
from faultbox.protocols.postgres.sql import query_pattern

_COMMANDS = ("connect", "write")


class _PostgresCodec(Codec, frozen=True):
    def check(self, rule: ProtocolRule) -> None:
        super().check(rule)
        matchers = dict(rule.matchers)
        command = matchers.get("command", "write").lower()
        if command not in _COMMANDS:
            raise SpecError(
                f'PostgreSQL has no command= "{matchers["command"]}"',
                f"{did_you_mean(command, _COMMANDS)} Match a statement's text with query=.",
            )
        if command == "connect" and "query" in matchers:
            raise SpecError('a login has no query: give command="connect" or query=, not both')
        if command == "connect" and isinstance(rule.action, DropReply):
            raise SpecError("drop_reply() does not apply to a login", "Use drop().")


def _pattern(name: str, glob: str) -> re.Pattern[str]:
    return query_pattern(glob) if name == "query" else glob_pattern(name, glob)


def _check_answer(answer: Error | Response) -> None:
    assert isinstance(answer, Error)
    example = 'Give a SQLSTATE, as in code="40001".'
    if answer.status is not None:
        raise SpecError("PostgreSQL's errors have no status=", example)
    if answer.code and not re.fullmatch("[0-9A-Z]{5}", answer.code):
        raise SpecError(f'code="{answer.code}" is not five digits or capital letters', example)
    if "\0" in answer.message:
        raise SpecError("message= has a NUL character, which would end it early")


CODEC = _PostgresCodec(
    "postgres",
    matchers=("query", "command"),
    actions=tuple(action for action in EVERY_ACTION if action is not Response),
    converse=PostgresConversation,
    pattern=_pattern,
    check_answer=_check_answer,
)
