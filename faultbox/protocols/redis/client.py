"""Redis steps: one command on one connection. An error reply is a failure."""

import json
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from faultbox.model.arguments import Arguments
from faultbox.model.errors import SpecError
from faultbox.model.steps import StepResult
from faultbox.protocols.base import Call, Protocol, Step
from faultbox.protocols.connection import CLOSED_EARLY, Connection, ExchangeError, connect
from faultbox.protocols.endpoint import Endpoint

_INCOMPLETE = object()


async def _exchange(words: Sequence[str], endpoint: Endpoint) -> StepResult:
    async with connect(endpoint) as connection:
        if password := endpoint.env.get("REDIS_PASSWORD"):
            user = endpoint.env.get("REDIS_USER")
            login = await _ask(connection, ["AUTH", user, password] if user else ["AUTH", password])
            if not login.ok:
                return login
        return await _ask(connection, words)


async def _ask(connection: Connection, words: Sequence[str]) -> StepResult:
    import hiredis

    encoded = tuple(word.encode(errors="surrogateescape") for word in words)
    connection.send(hiredis.pack_command(encoded))  # type: ignore[arg-type]  # its stub is wrong
    parser = hiredis.Reader(encoding="utf-8", errors="replace", notEnoughData=_INCOMPLETE)
    try:
        while (reply := parser.gets()) is _INCOMPLETE:
            if not (data := await connection.receive()):
                raise ExchangeError(CLOSED_EARLY)
            parser.feed(data)
        if isinstance(reply, hiredis.ReplyError):
            return StepResult(ok=False, error=str(reply) or "an empty error reply")
        # An error inside an array, as EXEC gives, becomes its text.
        body = json.dumps({"value": reply}, ensure_ascii=False, separators=(",", ":"), default=str)
    except (hiredis.ProtocolError, MemoryError, RecursionError, TypeError) as error:
        raise ExchangeError("the answer is not valid RESP") from error
    return StepResult(ok=True, body=body)


async def _greet(endpoint: Endpoint) -> StepResult:
    result = await _exchange(["PING"], endpoint)
    if result.error.startswith("NOAUTH"):
        return replace(result, error=f"{result.error} Set REDIS_PASSWORD in the service's env.")
    return result


def _word(arguments: Arguments, what: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise SpecError(f"{arguments.call}(): {what} must be a string or a number, not {value!r}")
    return str(value)


def _fixed(command: str, **defaults: str | int | None) -> Step:
    """A step whose keywords are the command's arguments, in order. None marks a required one."""

    def build(arguments: Arguments) -> Call:
        words = {}
        for keyword, default in defaults.items():
            value = arguments.raw(keyword) if arguments.has(keyword) else default
            if value is None:
                raise SpecError(f"{arguments.call}() needs {keyword}=")
            if isinstance(default, int):
                value = arguments.get(keyword, int, default)
            words[keyword] = _word(arguments, f"{keyword}=", value)
        key = words.get("key", words.get("pattern"))
        exchange = partial(_exchange, [command, *words.values()])
        if key is None:
            return Call(exchange, command, {})
        return Call(exchange, f"{command} {key}", {"key": key})

    return Step(tuple(defaults), build)


def _any_command(arguments: Arguments) -> Call:
    command = arguments.required("cmd", str).split()
    if not command:
        raise SpecError(f"{arguments.call}(): cmd= is empty", 'Name a command, such as "INFO".')
    rest = [
        _word(arguments, "each item of args=", item) for item in arguments.items("args", object)
    ]
    # The arguments stay out of the trace, since they may be a password.
    return Call(partial(_exchange, [*command, *rest]), command[0].upper(), {})


PROTOCOL = Protocol(
    "redis",
    {
        "get": _fixed("GET", key=None),
        "set": _fixed("SET", key=None, value=None),
        "del": _fixed("DEL", key=None),
        "delete": _fixed("DEL", key=None),
        "incr": _fixed("INCR", key=None),
        "ping": _fixed("PING"),
        "keys": _fixed("KEYS", pattern="*"),
        "lpush": _fixed("LPUSH", key=None, value=None),
        "rpush": _fixed("RPUSH", key=None, value=None),
        "lrange": _fixed("LRANGE", key=None, start=0, stop=-1),
        "command": Step(("cmd", "args"), _any_command),
    },
    greeting=_greet,
)
