"""One package for each protocol: its step client, its readiness probe and its codec."""

from importlib import import_module

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.protocols.base import Protocol, Request
from faultbox.protocols.conversation import Codec

__all__ = ["PROTOCOLS", "Protocol", "Request", "codec", "protocol"]

# Each module defines PROTOCOL, and is imported when a spec first names it.
PROTOCOLS = {
    "http": "faultbox.protocols.http.client",
    "postgres": "faultbox.protocols.postgres.client",
    "redis": "faultbox.protocols.redis.client",
    "tcp": "faultbox.protocols.tcp.client",
    "udp": "faultbox.protocols.udp.client",
}

_UNSUPPORTED = (
    "amqp",
    "cassandra",
    "clickhouse",
    "grpc",
    "http2",
    "kafka",
    "memcached",
    "mongodb",
    "mysql",
    "nats",
)
_USE_TCP = 'Use "tcp" for any protocol that runs over TCP.'


def protocol(name: str) -> Protocol:
    if name in PROTOCOLS:
        found: Protocol = import_module(PROTOCOLS[name]).PROTOCOL
        return found
    if name.lower() in _UNSUPPORTED:
        raise SpecError(f'the protocol "{name}" is not supported', _USE_TCP)
    raise SpecError(f'"{name}" is not a protocol', f"{did_you_mean(name, PROTOCOLS)} {_USE_TCP}")


def codec(name: str) -> Codec:
    found: Codec = import_module(PROTOCOLS[name].removesuffix("client") + "codec").CODEC
    return found
