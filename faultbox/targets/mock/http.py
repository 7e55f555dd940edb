"""An HTTP/1.1 mock."""

import asyncio
import re
from http import HTTPStatus
from urllib.parse import parse_qsl

import h11

from faultbox.model.mocks import Response, decoded_path
from faultbox.targets.mock.desk import LARGEST_REQUEST, Desk, as_text

_LARGEST_HEAD = 64 << 10
_LINGER_SECONDS = 1.0
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ORIGIN = re.compile(r"^https?://[^/?]*", re.IGNORECASE)


class HttpServer:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = h11.Connection(h11.SERVER, _LARGEST_HEAD)
        try:
            while isinstance(request := await _next_event(connection, reader), h11.Request):
                body = await _read_body(connection, reader, writer)
                response = await self._answer(request, body)
                data = _head(connection, response)
                # After an accepted CONNECT, it is no longer HTTP.
                if connection.our_state is h11.SEND_BODY:
                    if request.method != b"HEAD":
                        data += connection.send(h11.Data(response.body))
                    data += connection.send(h11.EndOfMessage())
                writer.write(data)
                await writer.drain()
                if connection.our_state is not h11.DONE:
                    return
                connection.start_next_cycle()
        except h11.RemoteProtocolError as error:
            refusal = self._refusal(error.error_status_hint, f"cannot read the request: {error}")
            self._desk.record(status_code=str(refusal.status), error=str(error))
            writer.write(_head(connection, refusal, ("Connection", "close")) + refusal.body)
            await _linger(reader, writer)

    async def _answer(self, request: h11.Request, body: bytes) -> Response:
        desk, method, text = self._desk, as_text(request.method), as_text(body)
        written, _, query = _ORIGIN.sub("", as_text(request.target)).partition("?")
        path = decoded_path(written) or "/"
        route = desk.mock.http_route(method, path)
        if answer := route.answer if route else desk.mock.default:
            seen = {
                "method": method,
                "path": path,
                "headers": _headers(request),
                "query": _first_values(query),
                "body": text,
            }
            response = await desk.resolve(answer, seen) or self._refusal(
                503, "cannot answer: the test has ended"
            )
        else:
            response = self._refusal(404, f"has no route for {method} {path}, and no default=")
        desk.record(
            method=method,
            path=path,
            query=query,
            body=text,
            route=route.key if route else "",
            matched=str(route is not None).lower(),
            status_code=str(response.status),
        )
        return response

    def _refusal(self, status: int, why: str) -> Response:
        text = f'the mock "{self._desk.interface.service}" {why}\n'
        return Response(text.encode(), status, (("Content-Type", "text/plain; charset=utf-8"),))


async def _next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(_LARGEST_HEAD))
    return event


async def _read_body(
    connection: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> bytes:
    if connection.they_are_waiting_for_100_continue:
        go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
        writer.write(connection.send(go_on))
    body = bytearray()
    while isinstance(event := await _next_event(connection, reader), h11.Data):
        body += event.data
        if len(body) > LARGEST_REQUEST:
            raise h11.RemoteProtocolError(f"its body is over {LARGEST_REQUEST >> 20} MiB", 413)
    return bytes(body)


def _head(connection: h11.Connection, response: Response, *extra: tuple[str, str]) -> bytes:
    status = response.status
    headers = [(name.encode(), value.encode()) for name, value in (*response.headers, *extra)]
    if status not in (204, 304):
        headers.append((b"Content-Length", b"%d" % len(response.body)))
    reason = _PHRASES.get(status, "")
    return connection.send(h11.Response(status_code=status, headers=headers, reason=reason))


async def _linger(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing with bytes unread would reset the connection, and lose the answer."""
    writer.write_eof()
    async with asyncio.timeout(_LINGER_SECONDS):
        while await reader.read(_LARGEST_HEAD):
            pass


def _headers(request: h11.Request) -> dict[str, str]:
    joined: dict[str, str] = {}
    for raw_name, raw_value in request.headers:
        name, value = as_text(raw_name).title(), as_text(raw_value)
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def _first_values(query: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        values.setdefault(name, value)
    return values
