"""Notes in SQLite over HTTP: POST /notes, GET /notes and GET /integrity. Needs Python 3.11+."""

import json
import sqlite3
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = int(sys.argv[1])
DATABASE = sys.argv[2]
QUERIES = {"/notes": "SELECT text FROM notes", "/integrity": "PRAGMA integrity_check"}


def execute(sql: str, *parameters: str) -> list[str]:
    with closing(sqlite3.connect(DATABASE, isolation_level=None)) as database:
        return [row[0] for row in database.execute(sql, parameters)]


class Notes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path in QUERIES:
            self.answer(QUERIES[self.path])
        else:
            self.send_error(404)

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.answer("INSERT INTO notes VALUES (?)", text)

    def answer(self, sql: str, *parameters: str) -> None:
        try:
            status, body = 200, json.dumps(execute(sql, *parameters))
        except sqlite3.Error as error:
            status, body = 500, json.dumps({"code": error.sqlite_errorcode, "error": str(error)})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


execute("CREATE TABLE IF NOT EXISTS notes (text TEXT)")
HTTPServer(("127.0.0.1", PORT), Notes).serve_forever()
