"""Which protocol a port speaks, going by its number and by what serves it."""

import re

from faultbox.model.errors import UsageError

_HTTP_PORTS = (80, 3000, 4000, 5000, 8000, 8008, 8080, 8081, 8888, 9090, 9200)
_BY_PORT = {6379: "redis", 5432: "postgres"} | dict.fromkeys(_HTTP_PORTS, "http")
_USUAL_PORTS = {
    6379: ("redis", "redis-server", "redis-stack", "redis-cli", "valkey", "valkey-server", "keydb"),
    5432: ("postgres", "postgresql", "postgis", "pgvector", "timescaledb", "pg_isready"),
    80: ("nginx", "httpd", "caddy"),
    8000: ("http.server", "uvicorn", "gunicorn"),
    3306: ("mysql", "mariadb"),
    27017: ("mongo", "mongodb"),
    5672: ("rabbitmq",),
    11211: ("memcached",),
    4222: ("nats",),
}
_BY_NAME = {name: port for port, names in _USUAL_PORTS.items() for name in names}


def usual_port(*names: str) -> int | None:
    """Of the first well-known program or image, such as "registry/team-redis:7"."""
    for name in names:
        base = re.split("[:@]", name.rpartition("/")[2])[0]
        if port := _BY_NAME.get(base) or _BY_NAME.get(base.rpartition("-")[2]):
            return port
    return None


def protocol_of(port: int | None) -> str | None:
    return _BY_PORT.get(port or 0)


def port_number(text: str, what: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError(f'{what}: "{text}" is not a port', "Give a number from 1 to 65535.")
    return int(text)
