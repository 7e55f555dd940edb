"""PostgreSQL steps: one query on one connection. An error from the server is a failure."""

import asyncio
import contextlib
import socket
from collections.abc import Mapping
from functools import partial

from faultbox.model.arguments import Arguments
from faultbox.model.errors import SpecError
from faultbox.model.steps import StepResult
from faultbox.protocols.base import Call, Protocol, Step
from faultbox.protocols.connection import ExchangeError, connected_socket, describe
from faultbox.protocols.endpoint import Endpoint
from faultbox.protocols.postgres.login import login_for, parse_connstr


async def _exchange(
    sql: str, want_rows: bool, settings: Mapping[str, str], endpoint: Endpoint
) -> StepResult:
    from faultbox.protocols.postgres import session

    login = login_for(endpoint, settings)
    try:
        sock = await connected_socket(endpoint)
    except OSError as error:
        raise ExchangeError(describe(error)) from error
    with sock:
        try:
            # The thread has a descriptor of its own, which nothing closes under it.
            body = await asyncio.to_thread(session.run, sock.dup(), login, sql, want_rows)
        finally:
            # After a timeout or a cancellation, this is what ends the thread.
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
    return StepResult(ok=True, body=body)


def _build(want_rows: bool, arguments: Arguments) -> Call:
    sql = arguments.required("sql", str).removeprefix("\ufeff")
    if not sql.strip():
        raise SpecError(f"{arguments.call}(): sql= is empty")
    if "\0" in sql:
        raise SpecError(f"{arguments.call}(): sql= has a NUL character, which PostgreSQL refuses")
    settings = parse_connstr(arguments.get("connstr", str, ""))
    return Call(partial(_exchange, sql, want_rows, settings), " ".join(sql.split()), {})


PROTOCOL = Protocol(
    "postgres",
    {
        "query": Step(("sql", "connstr"), partial(_build, True)),
        "exec": Step(("sql", "connstr"), partial(_build, False)),
    },
    greeting=partial(_exchange, "SELECT 1", True, {}),
)
