"""One blocking login and query with pg8000, on a socket that is already connected."""

import contextlib
import json
import math
import socket
import struct
from collections import defaultdict
from typing import Any

from pg8000 import converters, core, exceptions
from scramp import ScramException

from faultbox.protocols.connection import CLOSED_EARLY, ExchangeError, check_answer_size, describe
from faultbox.protocols.postgres.login import Login


def _number(text: str) -> int | float | str:
    """JSON has no NaN and no infinity, so those stay text."""
    if not math.isfinite(float(text)):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)


# Any other type keeps the server's own text.
_AS_JSON = {
    getattr(converters, name): converters.PG_TYPES[getattr(converters, name)]
    for kind in ("BOOLEAN", "SMALLINT", "INTEGER", "BIGINT", "TEXT", "VARCHAR", "JSON", "JSONB")
    for name in (kind, f"{kind}_ARRAY")
} | dict.fromkeys((converters.REAL, converters.FLOAT, converters.NUMERIC, converters.OID), _number)


class _Stream:
    """What pg8000 needs of a socket, with the limit and the errors of every other step."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._reader = sock.makefile("rb")
        self._unsent = bytearray()
        self._received = 0

    def makefile(self, mode: str) -> "_Stream":
        return self

    def write(self, data: bytes) -> None:
        self._unsent += data

    def flush(self) -> None:
        # The server may have said why it closed, and the next read finds that.
        with contextlib.suppress(OSError):
            self._sock.sendall(self._unsent)
        self._unsent.clear()

    def read(self, size: int) -> bytes:
        try:
            data = self._reader.read1(min(size, 64 * 1024))
        except OSError as error:
            raise ExchangeError(describe(error)) from error
        if not data:
            raise ExchangeError(CLOSED_EARLY)
        self._received += len(data)
        check_answer_size(self._received)
        return data

    def close(self) -> None:
        self._reader.close()


class _Session(core.CoreConnection):  # type: ignore[misc]
    def handle_AUTHENTICATION_REQUEST(self, data: bytes, context: Any) -> None:  # noqa: N802
        if any(data[:4]) and not self.password:
            raise ExchangeError(
                "the server asks for a password. Set POSTGRES_PASSWORD in the service's env."
            )
        super().handle_AUTHENTICATION_REQUEST(data, context)

    def handle_ERROR_RESPONSE(self, data: bytes, context: Any) -> None:  # noqa: N802
        super().handle_ERROR_RESPONSE(data, context)
        # pg8000 would read on, and report only that the connection closed.
        if context.error.args[0].get("V") in ("FATAL", "PANIC"):
            raise context.error

    def handle_ROW_DESCRIPTION(self, data: bytes, context: Any) -> None:  # noqa: N802
        # Of several results, the last one counts.
        context.rows = []
        super().handle_ROW_DESCRIPTION(data, context)

    def handle_DATA_ROW(self, data: bytes, context: Any) -> None:  # noqa: N802
        # pg8000's own raises on bytes that are not UTF-8.
        row, position = [], 2
        for convert in context.input_funcs:
            (size,) = struct.unpack_from("!i", data, position)
            start, position = position + 4, position + 4 + max(size, 0)
            row.append(None if size < 0 else convert(data[start:position].decode(errors="replace")))
        context.rows.append(row)

    def handle_COPY_IN_RESPONSE(self, data: bytes, context: Any) -> None:  # noqa: N802
        raise ExchangeError("a step cannot COPY from STDIN or to STDOUT")

    handle_COPY_OUT_RESPONSE = handle_COPY_IN_RESPONSE  # noqa: N815


def run(sock: socket.socket, login: Login, sql: str, want_rows: bool) -> str:
    """The step's body. It closes the socket."""
    with sock:
        sock.setblocking(True)
        try:
            with _Session(
                login.user,
                database=login.database,
                password=login.password,
                startup_params={"client_encoding": "UTF8", **login.parameters},
                sock=_Stream(sock),
                ssl_context=False,
            ) as session:
                session.pg_types = defaultdict(lambda: str, _AS_JSON)
                result = session.execute_simple(sql)
        except exceptions.DatabaseError as error:
            said = defaultdict(str, error.args[0])
            raise ExchangeError(f"{said['S']}: {said['M']} (SQLSTATE {said['C']})") from error
        except (exceptions.InterfaceError, ScramException) as error:
            raise ExchangeError(str(error)) from error
        except (LookupError, ValueError, AttributeError, RecursionError, struct.error) as error:
            raise ExchangeError("the answer is not valid in PostgreSQL's protocol") from error
    names = _distinct([column["name"] for column in result.columns or ()])
    rows = [dict(zip(names, row, strict=True)) for row in result.rows or ()]
    body = rows if want_rows else {"rows_affected": max(result.row_count, 0)}
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


def _distinct(names: list[str]) -> list[str]:
    """A join's second `id` becomes `id_2`, so that no column is lost."""
    distinct: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in distinct or (count > 1 and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        distinct.append(candidate)
    return distinct
