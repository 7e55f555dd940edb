"""The mocks' reading of requests, without sockets."""

import asyncio
import contextlib

from faultbox.model.mocks import HttpRoute, Mock, PrefixRoute, Response
from faultbox.model.services import Interface
from faultbox.targets.mock import redis
from faultbox.targets.mock.desk import Desk
from faultbox.targets.mock.http import HttpServer
from faultbox.targets.mock.plain import TcpServer
from tests.fuzz.target import target
from tests.protocols.test_http_codec import EXCHANGES

ANSWER = Response(b"ok", is_text=True)
MOCK = Mock((HttpRoute("* /", "*", "/", ANSWER),), (PrefixRoute("A", ANSWER),))


class Nowhere:
    """Stands for the event log and the connection."""

    def emit(self, kind, service, fields, event_type):
        "".join(fields.values()).encode()

    def write(self, data=b""):
        assert isinstance(data, bytes)

    write_eof = write

    async def drain(self):
        pass


def serve(converse, data):
    async def connection():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        await converse(reader, Nowhere())

    asyncio.run(connection())


def desk(protocol):
    return Desk(MOCK, Interface("mock", "main", protocol, 1), Nowhere(), post=None)


@target([*(request for request, _ in EXCHANGES.values()), b"GET http://a/%2F?b=c HTTP/1.0\n\n"])
def http_mock(data):
    serve(HttpServer(desk("http")), data)


@target([b"A\r\nAb\nA"])
def tcp_mock(data):
    serve(TcpServer(desk("tcp")), data)


@target(
    [b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\nset 'a b' \"c\"\r\n"], ValueError, asyncio.LimitOverrunError
)
def redis_mock(data):
    """Only the reading: the commands are fakeredis's."""

    async def read_all(reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                assert sum(map(len, await redis._read_command(reader))) <= len(data)

    serve(read_all, data)
