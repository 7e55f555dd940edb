"""A ledger over HTTP: POST /entries appends a line, and GET /entries lists the lines.

Its promise: an entry that was answered with 201 is on disk.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PORT = int(sys.argv[1])
JOURNAL = Path(sys.argv[2])


def append(entry: bytes) -> None:
    with JOURNAL.open("ab", buffering=0) as journal:
        line = entry + b"\n"
        if journal.write(line) < len(line):
            raise OSError("only part of the entry was written")
        os.fsync(journal.fileno())


class Ledger(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, JOURNAL.read_text().splitlines())

    def do_POST(self) -> None:
        entry = self.rfile.read(int(self.headers["Content-Length"]))
        size_before = JOURNAL.stat().st_size
        try:
            append(entry)
        except OSError as error:
            os.truncate(JOURNAL, size_before)
            self.answer(503, {"error": str(error)})
        else:
            self.answer(201, {"stored": True})

    def answer(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


JOURNAL.touch()
HTTPServer(("127.0.0.1", PORT), Ledger).serve_forever()
