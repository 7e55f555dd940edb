"""Keeps one value in a file: store.py PORT FILE."""

import os
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

VALUE = Path(sys.argv[2])


class Store(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, VALUE.read_bytes() if VALUE.exists() else b"")

    def do_PUT(self) -> None:
        body, draft = self.rfile.read(int(self.headers["Content-Length"])), f"{VALUE}.new"
        try:
            with open(draft, "wb", buffering=0) as file:
                file.write(body)
                os.fsync(file.fileno())
            os.replace(draft, VALUE)
        except OSError:
            self.answer(503)
        else:
            self.answer(204)

    def answer(self, status: int, body: bytes = b"") -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


TCPServer.allow_reuse_address = True
TCPServer(("127.0.0.1", int(sys.argv[1])), Store).serve_forever()
