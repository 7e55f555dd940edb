"""One setting over HTTP: PUT / saves it, and GET / reads it.

Its promise: a value that was answered with 200 is never lost. It breaks that promise unless it is
started with --sync.
"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PORT = int(sys.argv[1])
FILE = Path(sys.argv[2])
SYNCS = "--sync" in sys.argv


def save(value: bytes) -> None:
    draft = FILE.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(value)
        file.flush()
        # The bug: without this, the new name can reach the disk before the content does.
        if SYNCS:
            os.fsync(file.fileno())
    draft.replace(FILE)
    folder = os.open(FILE.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


class Settings(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(FILE.read_bytes() if FILE.exists() else b"default")

    def do_PUT(self) -> None:
        save(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(b"saved")

    def answer(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", PORT), Settings).serve_forever()
