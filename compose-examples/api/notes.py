"""Notes in Redis: PUT /notes/NAME stores the body, and GET /notes/NAME gives it back."""

import signal
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import redis

LONGEST_NOTE = 65536


class Notes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(*self.exchange(None))

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LONGEST_NOTE:
            self.answer(HTTPStatus.BAD_REQUEST, b"a note needs a Content-Length, up to 64 KB")
        else:
            self.answer(*self.exchange(self.rfile.read(int(length))))

    def exchange(self, note: bytes | None) -> tuple[HTTPStatus, bytes]:
        if not self.path.startswith("/notes/"):
            return HTTPStatus.NOT_FOUND, b"notes are under /notes/"
        try:
            with redis.Redis("redis", socket_timeout=2) as store:
                if note is not None:
                    store.set(self.path, note)
                    return HTTPStatus.CREATED, b"stored"
                found = store.get(self.path)
        except redis.RedisError as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode()
        return (HTTPStatus.NOT_FOUND, b"no such note") if found is None else (HTTPStatus.OK, found)

    def answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", 8080), Notes).serve_forever()
