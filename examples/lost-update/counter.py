"""A counter over HTTP, kept in a file: POST adds one, and GET reads it.

With --lock it is correct. Without, two requests can both read the old value.
"""

import contextlib
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = int(sys.argv[1])
FILE = os.open(sys.argv[2], os.O_RDWR | os.O_CREAT)
GUARD = threading.Lock() if "--lock" in sys.argv else contextlib.nullcontext()


def read() -> int:
    return int(os.pread(FILE, 20, 0) or 0)


class Counter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(read())

    def do_POST(self) -> None:
        with GUARD:
            value = read() + 1
            os.pwrite(FILE, b"%d" % value, 0)
        self.answer(value)

    def answer(self, value: int) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % value)


ThreadingHTTPServer(("127.0.0.1", PORT), Counter).serve_forever()
