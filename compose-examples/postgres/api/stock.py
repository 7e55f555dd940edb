"""A count in PostgreSQL, cached in Redis: POST /stock adds one, and GET /stock reads it."""

import contextlib
import signal
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg
import redis

ATTEMPTS = 3
cache = redis.Redis("redis", socket_timeout=2)


class Database:
    """One long-lived connection, as in a pool, which is replaced once it breaks."""

    connection: psycopg.Connection | None = None

    def run(self, sql: str) -> psycopg.Cursor:
        if self.connection is None or self.connection.closed:
            self.connection = psycopg.connect(autocommit=True, connect_timeout=2)
        return self.connection.execute(sql)


def add() -> tuple[HTTPStatus, bytes]:
    for _ in range(ATTEMPTS):
        # Only these errors prove that nothing was stored, so only they are safe to retry.
        with contextlib.suppress(
            psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure
        ):
            db.run("INSERT INTO stock DEFAULT VALUES")
            return HTTPStatus.CREATED, b"added"
    return HTTPStatus.CONFLICT, b"try again"


def count() -> tuple[HTTPStatus, bytes]:
    with contextlib.suppress(redis.RedisError):
        if cached := cache.get("stock"):
            return HTTPStatus.OK, cached
    (total,) = db.run("SELECT count(*) FROM stock").fetchone()
    with contextlib.suppress(redis.RedisError):
        cache.set("stock", total, ex=60)
    return HTTPStatus.OK, str(total).encode()


class Stock(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(*self.exchange())

    def do_POST(self) -> None:
        outcome = self.exchange()
        # A write that reported a failure may have been stored all the same.
        with contextlib.suppress(redis.RedisError):
            cache.delete("stock")
        self.answer(*outcome)

    def exchange(self) -> tuple[HTTPStatus, bytes]:
        if self.path != "/stock":
            return HTTPStatus.NOT_FOUND, b"there is only /stock"
        try:
            return add() if self.command == "POST" else count()
        except psycopg.Error as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode()

    def answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
db = Database()
db.run("CREATE TABLE IF NOT EXISTS stock (id serial PRIMARY KEY)")
HTTPServer(("", 8080), Stock).serve_forever()
