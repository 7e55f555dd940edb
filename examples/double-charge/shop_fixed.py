"""A shop: POST /orders charges the customer, and tries again if the payment service fails.

Its promise: an order is charged once.
"""

import json
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

PAYMENTS = "127.0.0.1:18091"
ATTEMPTS = 3


def charge(order: dict) -> bool:
    # Every attempt has the same key, by which the payment service knows a repeat.
    headers = {"Content-Type": "application/json", "Idempotency-Key": f"order-{order['id']}"}
    for _ in range(ATTEMPTS):
        payments = HTTPConnection(PAYMENTS, timeout=5)
        try:
            payments.request("POST", "/charges", json.dumps(order).encode(), headers)
            answer = payments.getresponse()
            answer.read()
            if answer.status == 201:
                return True
        except OSError as error:
            print(f"the charge failed: {error}", flush=True)
        finally:
            payments.close()
    return False


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200)

    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(201 if charge(order) else 502)

    def answer(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


HTTPServer(("127.0.0.1", 18090), Shop).serve_forever()
