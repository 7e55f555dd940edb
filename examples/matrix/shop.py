"""A shop over HTTP: GET /items lists the stock, and POST /orders records an order."""

import contextlib
import os
import sys
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ORDERS = Path(os.environ["FAULTBOX_DATA_DIR"]) / "orders.log"


def items_in_stock() -> bytes | None:
    with contextlib.closing(HTTPConnection(os.environ["FAULTBOX_STOCK_API_ADDR"])) as stock:
        stock.request("GET", "/items")
        answer = stock.getresponse()
        return answer.read() if answer.status == 200 else None


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, (items_in_stock() or b"[]") if self.path == "/items" else b"")

    def do_POST(self) -> None:
        if not items_in_stock():
            self.answer(503, b"the stock cannot be checked")
            return
        # The bug: an order that could not be written is confirmed all the same.
        with contextlib.suppress(OSError), ORDERS.open("ab", buffering=0) as orders:
            orders.write(b"tea\n")
        self.answer(201, b"ordered")

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(sys.argv[1])), Shop).serve_forever()
