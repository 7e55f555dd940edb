"""One package for each protocol: its step client and its readiness probe."""

from importlib import import_module

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.protocols.base import Protocol, Request

__all__ = ["PROTOCOLS", "Protocol", "Request", "protocol"]

# Each module defines PROTOCOL, and is imported when a spec first names it.
PROTOCOLS = {
    "http": "faultbox.protocols.http.client",
    "redis": "faultbox.protocols.redis.client",
    "tcp": "faultbox.protocols.tcp.client",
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
    "postgres",
    "udp",
)
_USE_TCP = 'Use "tcp" for any protocol that runs over TCP.'


def protocol(name: str) -> Protocol:
    if name in PROTOCOLS:
        found: Protocol = import_module(PROTOCOLS[name]).PROTOCOL
        return found
    if name.lower() in _UNSUPPORTED:
        raise SpecError(f'the protocol "{name}" is not supported', _USE_TCP)
    raise SpecError(f'"{name}" is not a protocol', f"{did_you_mean(name, PROTOCOLS)} {_USE_TCP}")
